/* AVX-VNNI's vpdpbusd for an x86-64 Linux machine that lacks it: each one traps, and is carried out here.
 *
 *     cc -O2 -shared -fPIC -o avx_vnni.so tests/avx_vnni.c
 *     LD_PRELOAD=./avx_vnni.so NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma,+f16c,+avxvnni pytest -p no:faulthandler ...
 *
 * So the tests run the very machine code that such a CPU would get. It says nothing of speed.
 */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

enum { LOW_HALVES = 160, IN_USE = 512, HIGH_HALVES = 576 }; /* offsets in the saved state of the vector registers */
static const int GENERAL[16] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};

static void read_vector(uint8_t *state, int number, void *into) {
    memcpy(into, state + LOW_HALVES + 16 * number, 16);
    memcpy((uint8_t *)into + 16, state + HIGH_HALVES + 16 * number, 16);
}

static void carry_out(int signal_number, siginfo_t *info, void *context) {
    mcontext_t *cpu = &((ucontext_t *)context)->uc_mcontext;
    uint8_t *state = (uint8_t *)cpu->fpregs, *code = (uint8_t *)cpu->gregs[REG_RIP], *next = code + 5;
    if (code[0] != 0xC4 || (code[1] & 31) != 2 || (code[2] & 0x87) != 5 || code[3] != 0x50) { /* VEX.256.66.0F38.W0 50 */
        signal(SIGILL, SIG_DFL);
        return;
    }
    if (!(state[IN_USE] & 2)) memset(state + LOW_HALVES, 0, 256); /* registers that are all zero are not saved */
    if (!(state[IN_USE] & 4)) memset(state + HIGH_HALVES, 0, 256);
    state[IN_USE] |= 6;

    int more_target = code[1] & 128 ? 0 : 8, more_index = code[1] & 64 ? 0 : 8, more_base = code[1] & 32 ? 0 : 8;
    int mode = code[4] >> 6, target = (code[4] >> 3 & 7) + more_target, base = code[4] & 7;
    int32_t sums[8];
    uint8_t left[32];
    int8_t right[32];
    read_vector(state, target, sums);
    read_vector(state, ~code[2] >> 3 & 15, left);
    if (mode == 3) {
        read_vector(state, base + more_base, right);
    } else {
        int64_t address = 0;
        int scaled = base == 4;
        if (scaled) {
            int index = (*next >> 3 & 7) + more_index;
            if (index != 4) address = cpu->gregs[GENERAL[index]] << (*next >> 6);
            base = *next++ & 7;
        }
        int no_base = mode == 0 && base == 5;
        if (!no_base) address += cpu->gregs[GENERAL[base + more_base]];
        if (mode == 1) address += *(int8_t *)next++;
        if (mode == 2 || no_base) address += *(int32_t *)next, next += 4;
        if (no_base && !scaled) address += (int64_t)next;
        memcpy(right, (void *)address, 32);
    }
    for (int i = 0; i < 32; i++) sums[i / 4] += left[i] * right[i];
    memcpy(state + LOW_HALVES + 16 * target, sums, 16);
    memcpy(state + HIGH_HALVES + 16 * target, sums + 4, 16);
    cpu->gregs[REG_RIP] = (greg_t)next;
}

__attribute__((constructor)) static void install(void) {
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = carry_out, .sa_flags = SA_SIGINFO}, 0);
}
