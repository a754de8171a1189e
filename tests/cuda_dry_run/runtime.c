/* A stand-in for the CUDA runtime, with two devices whose memory is the host's and whose kernels do nothing.
   On it, onnxruntime's real CUDA provider places a graph, validates shapes, allocates and dispatches.
   It proves no number and no speed. `run` makes every function that is not here answer "success". */
#include <driver_types.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* Tests read and set these through ctypes. */
size_t dry_capacity = 24ULL << 30, dry_used[2], dry_peak[2], dry_launches[2], dry_bytes_to_host;
size_t dry_waits, dry_copies, dry_handles, dry_graphs, dry_captures, dry_replays, dry_bad_captures;
int dry_major = 8, dry_minor = 9, dry_driver = 13000;

enum { HEADER = 4096, PAGE = 2 << 20, PROCESSORS = 128, SHARED = 49152, SHARED_OPT_IN = 101376 };
enum { HANDLE_BYTES = 8 << 20, GRAPH_NODE_BYTES = 4096 }; /* device memory, as users of cuBLAS and of graphs report it */
static __thread int current;

int cudaGetDeviceCount(int *count) { *count = 2; return 0; }
int cudaGetDevice(int *device) { *device = current; return 0; }
int cudaSetDevice(int device) { current = device; return 0; }
int cudaDriverGetVersion(int *version) { *version = dry_driver; return 0; }
int cudaRuntimeGetVersion(int *version) { *version = 13000; return 0; }
const char *cudaGetErrorString(int error) { return error == cudaErrorMemoryAllocation ? "out of memory" : "error"; }
const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = "dry run", .major = dry_major, .minor = dry_minor, .totalGlobalMem = dry_capacity, .warpSize = 32,
      .sharedMemPerBlock = SHARED, .sharedMemPerBlockOptin = SHARED_OPT_IN, .sharedMemPerMultiprocessor = 102400,
      .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 1536, .multiProcessorCount = PROCESSORS, .l2CacheSize = 1 << 20,
      .maxBlocksPerMultiProcessor = 16, .unifiedAddressing = 1, .canMapHostMemory = 1,
      .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535}};
  return 0;
}

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
  switch (attribute) {
  case cudaDevAttrComputeCapabilityMajor: *value = dry_major; break;
  case cudaDevAttrComputeCapabilityMinor: *value = dry_minor; break;
  case cudaDevAttrMultiProcessorCount: *value = PROCESSORS; break;
  case cudaDevAttrMaxSharedMemoryPerBlock: *value = SHARED; break;
  case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = SHARED_OPT_IN; break;
  case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = 102400; break;
  case cudaDevAttrWarpSize: *value = 32; break;
  case cudaDevAttrMaxThreadsPerBlock: *value = 1024; break;
  case cudaDevAttrMaxThreadsPerMultiProcessor: *value = 1536; break;
  case cudaDevAttrMaxGridDimX: *value = 2147483647; break;
  case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: *value = 65535; break;
  default: *value = 1;
  }
  return 0;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
  attributes->sharedSizeBytes = attributes->constSizeBytes = attributes->localSizeBytes = 0;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 64;
  attributes->ptxVersion = attributes->binaryVersion = 10 * dry_major + dry_minor;
  attributes->maxDynamicSharedSizeBytes = SHARED_OPT_IN;
  return 0;
}

/* Waits. While a stream is captured, CUDA forbids them, and allocations too. */
static int capturing;
static size_t captured_launches;
static int waited(void) { dry_waits++; dry_bad_captures += capturing; return 0; }
#define WAIT(name) int name(void) { return waited(); }
WAIT(cudaDeviceSynchronize) WAIT(cudaStreamSynchronize) WAIT(cudaEventSynchronize)

/* Memory. A page before each block holds its size and its device. */
int cudaMalloc(char **pointer, size_t size) {
  dry_bad_captures += capturing;
  if (size > PAGE / 2) size = (size + PAGE - 1) / PAGE * PAGE;
  if (dry_used[current] + size > dry_capacity) return cudaErrorMemoryAllocation;
  size_t *block = mmap(0, HEADER + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (block == MAP_FAILED) return cudaErrorMemoryAllocation;
  block[0] = size, block[1] = current;
  dry_used[current] += size;
  if (dry_used[current] > dry_peak[current]) dry_peak[current] = dry_used[current];
  *pointer = (char *)block + HEADER;
  return 0;
}

int cudaFree(char *pointer) {
  if (!pointer) return 0;
  size_t *block = (size_t *)(pointer - HEADER);
  dry_used[block[1]] -= block[0];
  return waited() | munmap(block, HEADER + block[0]);
}

int cudaMemGetInfo(size_t *free, size_t *total) { *total = dry_capacity, *free = *total - dry_used[current]; return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { return cudaMemGetInfo(free, total); }
int cuDeviceTotalMem_v2(size_t *total) { *total = dry_capacity; return 0; }

static struct { char *start; size_t size; } pinned[4096];
int cudaMallocHost(void **pointer, size_t size) {
  int entry = 0, status = posix_memalign(pointer, HEADER, size);
  while (pinned[entry].start) entry++;
  if (!status) pinned[entry].start = *pointer, pinned[entry].size = size;
  return status;
}
int cudaHostAlloc(void **pointer, size_t size) { return cudaMallocHost(pointer, size); }
int cudaFreeHost(char *pointer) {
  for (int entry = 0; entry < 4096; entry++)
    if (pinned[entry].start == pointer) pinned[entry].start = 0;
  free(pointer);
  return 0;
}
static int is_pinned(const char *pointer) {
  for (int entry = 0; entry < 4096; entry++)
    if (pinned[entry].start && (size_t)(pointer - pinned[entry].start) < pinned[entry].size) return 1;
  return 0;
}
int cudaHostGetDevicePointer(void **device, void *host) { *device = host; return 0; }
int cudaMemcpyFromSymbol(void *to, const void *symbol, size_t size) { memset(to, 0, size); return 0; }

/* Only a copy within the device, or one of pinned memory, lets the host go on. */
int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind) {
  int up = kind == cudaMemcpyHostToDevice, down = kind == cudaMemcpyDeviceToHost;
  if ((up && !is_pinned(from)) || (down && !is_pinned(to))) waited();
  dry_copies += up || down, dry_bytes_to_host += down * size;
  memmove(to, from, size);
  return 0;
}
int cudaMemcpy(void *to, const void *from, size_t size, int kind) {
  size_t before = dry_waits;
  cudaMemcpyAsync(to, from, size, kind);
  return dry_waits == before ? waited() : 0;
}

/* Kernels are only counted, and most handles are only distinct. */
#define LAUNCH(name) int name(void) { dry_launches[current]++; captured_launches++; return 0; }
LAUNCH(__cudaLaunchKernel) LAUNCH(cudaLaunchKernel) LAUNCH(cudaLaunchCooperativeKernel) LAUNCH(cudaLaunchKernelExC)
#define HANDLE(name) int name(void **handle) { *handle = calloc(1, 64); return 0; }
HANDLE(cudaStreamCreate) HANDLE(cudaStreamCreateWithFlags) HANDLE(cudaStreamCreateWithPriority)
HANDLE(cudaEventCreate) HANDLE(cudaEventCreateWithFlags) HANDLE(cublasLtCreate)
HANDLE(cuCtxGetCurrent) HANDLE(cuDevicePrimaryCtxRetain)

/* A cuBLAS handle and a CUDA graph take device memory. */
enum { CUBLAS_STATUS_ALLOC_FAILED = 3 };
int cublasCreate_v2(char **handle) {
  return cudaMalloc(handle, HANDLE_BYTES) ? CUBLAS_STATUS_ALLOC_FAILED : (dry_handles++, 0);
}
int cublasDestroy_v2(char *handle) { dry_handles--; return cudaFree(handle); }
const char *cublasGetStatusName(int status) { return status == CUBLAS_STATUS_ALLOC_FAILED ? "ALLOC_FAILED" : "error"; }
const char *cublasGetStatusString(int status) { return cublasGetStatusName(status); }

int cudaStreamBeginCapture(void) { capturing = 1, captured_launches = 0; return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = capturing; return 0; }
int cudaStreamEndCapture(void *stream, size_t *graph) { capturing = 0, *graph = captured_launches + 1; return 0; }
int cudaGraphInstantiate(char **executable, size_t nodes) {
  int status = cudaMalloc(executable, nodes * GRAPH_NODE_BYTES);
  dry_graphs += !status, dry_captures += !status;
  return status;
}
int cudaGraphExecDestroy(char *executable) { dry_graphs--; return cudaFree(executable); }
int cudaGraphLaunch(void) { dry_replays++; return 0; }

void **__cudaRegisterFatBinary(void) { static void *binary[4]; return binary; }
int __cudaGetKernel(const void **kernel, const void *function) { *kernel = function; return 0; }
int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 1; return 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 2; return 0; }
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) { function(data); return 0; }
