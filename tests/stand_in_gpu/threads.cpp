/* Runs a block's threads as coroutines, each until it has to wait for the others, and is their warps' hardware.
 *
 * The matrix instructions follow the fragment layouts of NVIDIA's PTX, and know nothing of the kernels' tiles. */
#include <setjmp.h>
#include <ucontext.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "kernels.h"
#include "threads.h"

Index threadIdx, blockIdx, gridDim;

namespace {

enum State { READY, AT_BARRIER, AT_EXCHANGE, DONE };
constexpr unsigned MOST_THREADS = 1024, MOST_PARAMETERS = 96, STACK_BYTES = 1 << 18, OFFER_BYTES = 32;

struct Thread {
  jmp_buf place;
  State state;
  bool exists;
  unsigned exchanges;
} threads[MOST_THREADS];
jmp_buf scheduler;
const Kernel *kernel;
const uint64_t *arguments;
/* There are two tables, so that a lane may offer again before the others have read the last. */
alignas(16) char offers[2][MOST_THREADS / 32][32 * OFFER_BYTES];

template <size_t... N> void call_with(std::index_sequence<N...>) {
  ((void (*)(decltype(uint64_t(N))...))kernel->function)(arguments[N]...);
}

void pause(State state) {
  Thread &thread = threads[threadIdx.x];
  thread.state = state;
  if (!_setjmp(thread.place)) _longjmp(scheduler, 1);
}

/* Arguments beyond a function's own do no harm in any of Linux's calling conventions. */
void serve() {
  for (;;) call_with(std::make_index_sequence<MOST_PARAMETERS>()), pause(DONE);
}

__attribute__((noinline)) void resume(unsigned number) {
  Thread &thread = threads[threadIdx.x = number];
  if (_setjmp(scheduler)) return;
  if (std::exchange(thread.exists, true)) _longjmp(thread.place, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
  makecontext(&context, serve, 0);
  setcontext(&context);
}

/* A warp runs as far ahead of the others as it can, which shows a barrier that is missing. */
State run_warp(unsigned first, unsigned count, bool backwards) {
  for (;;) {
    for (unsigned lane = 0; lane < count; lane++) resume(first + (backwards ? count - 1 - lane : lane));
    State state = threads[first].state;
    for (unsigned lane = 0; lane < count; lane++)
      if (threads[first + lane].state != state) violate("the lanes of a warp wait for different things");
    if (state != AT_EXCHANGE) return state;
    if (count < 32) violate("a warp's instruction needs all its lanes");
  }
}

struct Fragments {
  unsigned a[4], b[2];
};

float half_of(unsigned pair, int which) { return widen(pair >> 16 * which); }

const unsigned short *const *rows_of(const void *row) {
  if ((uintptr_t)row % 16) violate("a matrix's row is not aligned to 16 bytes");
  return (const unsigned short *const *)exchange(&row, sizeof row);
}

} // namespace

void run_block(const Kernel *given, const uint64_t *values, unsigned block, unsigned blocks, unsigned count,
               bool backwards) {
  if (given->parameters > MOST_PARAMETERS) violate("the stand-in cannot pass this many parameters");
  static uint64_t padded[MOST_PARAMETERS];
  memcpy(padded, values, given->parameters * sizeof *values);
  kernel = given, arguments = padded, blockIdx.x = block, gridDim.x = blocks;
  for (unsigned i = 0; i < count; i++) threads[i].exchanges = 0;
  for (unsigned warps = (count + 31) / 32, done = 0; !done;) {
    for (unsigned i = 0; i < warps; i++) {
      unsigned first = 32 * (backwards ? warps - 1 - i : i);
      done += run_warp(first, count - first < 32 ? count - first : 32, backwards) == DONE;
    }
    if (done && done != warps) violate("some threads of a block wait at a barrier that others never reach");
  }
}

void __syncthreads() { pause(AT_BARRIER); }

const void *exchange(const void *offer, unsigned long bytes) {
  char *table = offers[threads[threadIdx.x].exchanges++ % 2][threadIdx.x / 32];
  memcpy(table + threadIdx.x % 32 * bytes, offer, bytes);
  pause(AT_EXCHANGE);
  return table;
}

float widen(unsigned short bits) {
  static const auto table = [] {
    std::array<float, 1 << 16> values;
    for (unsigned n = 0; n < values.size(); n++) values[n] = __builtin_bit_cast(_Float16, (unsigned short)n);
    return values;
  }();
  return table[bits];
}

unsigned short narrow(float value) { return __builtin_bit_cast(unsigned short, (_Float16)value); }

/* ldmatrix: each four lanes in turn receive a row, and each of those lanes two neighbouring elements. */
void load_matrices(unsigned (&parts)[4], const void *row) {
  const auto rows = rows_of(row);
  const unsigned lane = threadIdx.x % 32;
  for (int i = 0; i < 4; i++) memcpy(&parts[i], rows[8 * i + lane / 4] + lane % 4 * 2, 4);
}

/* With .trans, the same of each matrix's transpose. */
void load_transposed(unsigned (&parts)[4], const void *row) {
  const auto rows = rows_of(row);
  const unsigned lane = threadIdx.x % 32;
  for (int i = 0; i < 4; i++)
    parts[i] = rows[8 * i + lane % 4 * 2][lane / 4] | (unsigned)rows[8 * i + lane % 4 * 2 + 1][lane / 4] << 16;
}

/* mma.m16n8k16: lane 4g + t has A's rows g and g + 8 at 2t, 2t + 1 and 8 further on, the same of B's column g,
 * and the sums' rows g and g + 8 at 2t and 2t + 1. */
void multiply_matrices(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  const Fragments own = {{a[0], a[1], a[2], a[3]}, {b0, b1}};
  const auto all = (const Fragments *)exchange(&own, sizeof own);
  for (int i = 0; i < 4; i++) {
    const int row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
    for (int k = 0; k < 16; k++)
      sums[i] += half_of(all[row % 8 * 4 + k % 8 / 2].a[row / 8 + k / 8 * 2], k % 2) *
                 half_of(all[column * 4 + k % 8 / 2].b[k / 8], k % 2);
  }
}
