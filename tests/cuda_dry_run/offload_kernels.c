/* Part of runtime.c: the three kernels that onnxruntime's expert offload needs, as its host code reads their results.
   The router's picks are made up. With them, its caches, its streaming and its experts on the CPU all run for real. */
#include <sched.h>
#include <stdint.h>

enum { MOST_KERNELS = 256, MOST_EXPERTS = 512, MOST_LAYERS = 64, MOST_VALUES = 1 << 16 };

/* Tokens take turns to pick the next top-k of the `count` experts that start at `first`. */
int dry_routed_first, dry_routed_count = MOST_EXPERTS;
/* For each layer that has decoded since `dry_layers` was 0: each expert's slot on the GPU, or -1. */
int dry_layers, dry_slots[MOST_LAYERS][MOST_EXPERTS];
/* What the CPU's experts get, and last gave, in bfloat16: [tokens, hidden] and [k, tokens, hidden]. */
uint16_t dry_cpu_input[MOST_VALUES], dry_cpu_output[MOST_VALUES];
/* The RAM that was pinned where it lay. With `dry_forgets`, its pages are dropped then, so that a test needs none. */
size_t dry_registered;
int dry_forgets;

#define NUMBER(position) (*(int *)arguments[position])
#define POINTER(position) (*(void **)arguments[position])

/* SoftmaxTopK */
static void route(void **arguments) {
  int *picks = POINTER(2), tokens = NUMBER(3), left = NUMBER(4) - dry_routed_first, k = NUMBER(5);
  int count = dry_routed_count < left ? dry_routed_count : left;
  for (int pick = 0; pick < tokens * k; pick++) picks[pick] = dry_routed_first + pick % count;
}

/* Hands a decoded token's picks and activations to the CPU's threads, and rings their doorbell. */
static void classify(void **arguments) {
  int *picks = POINTER(0), *slots = POINTER(1), experts = NUMBER(2), routes = NUMBER(3), tokens = NUMBER(19);
  uint64_t *rings = POINTER(16), *doorbell = POINTER(17);
  memcpy(dry_slots[dry_layers++ % MOST_LAYERS], slots, experts * sizeof(int));
  if (!rings) return; /* the GPU has all of this layer's experts */
  memcpy(POINTER(12), picks, routes * sizeof(int));
  memcpy(POINTER(14), dry_cpu_input, NUMBER(15) * 16);
  memcpy(POINTER(18), &tokens, sizeof(int));
  __atomic_store_n(doorbell, ++*rings, __ATOMIC_RELEASE);
}

/* Waits for the CPU's answer. */
static void merge(void **arguments) {
  uint64_t *rings = POINTER(9), *answered = POINTER(10);
  size_t values = (size_t)NUMBER(6) * NUMBER(7) * NUMBER(8);
  while (__atomic_load_n(answered, __ATOMIC_ACQUIRE) < *rings) sched_yield();
  if (values <= MOST_VALUES) memcpy(dry_cpu_output, POINTER(1), values * sizeof(uint16_t));
}

static struct { const void *kernel; void (*run)(void **); } emulated[MOST_KERNELS];
static int emulated_count;

void __cudaRegisterFunction(void **binary, const void *kernel, const char *name) {
  void (*run)(void **) = 0;
  if (strstr(name, "SoftmaxTopK") && !strstr(name, "Fused") && !strstr(name, "Packed")) run = route;
  if (strstr(name, "QMoEOffloadClassifyKernel")) run = classify;
  if (strstr(name, "QMoEOffloadMergeFinalizeCombineKernel")) run = merge;
  if (run) emulated[emulated_count].kernel = kernel, emulated[emulated_count++].run = run;
}

static void emulate(const void *kernel, void **arguments) {
  for (int entry = 0; entry < emulated_count && !capturing; entry++)
    if (emulated[entry].kernel == kernel) emulated[entry].run(arguments);
}

/* A doorbell's counter must start at 0. Larger blocks are left untouched, so that they take no RAM. */
int cudaMemsetAsync(void *pointer, int value, size_t size) {
  if (size <= HEADER) memset(pointer, value, size);
  return 0;
}

int cudaHostRegister(void *pointer, size_t size) {
  dry_registered += size;
  if (dry_forgets) madvise(pointer, size, MADV_DONTNEED);
  return 0;
}
