// Runs a CUDA kernel on the host. Each thread of a block is a coroutine that runs until it has to
// wait for another, so a missing barrier gives a wrong result, and divergence at one is a deadlock.
#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <vector>

#define __device__
#define __forceinline__ inline
#define __global__
#define __launch_bounds__(...)
#define __shared__ static
#define __popcll __builtin_popcountll

inline int __clzll(unsigned long long bits) { return bits ? __builtin_clzll(bits) : 64; }
template <class T> T sinpi(T x) { return sin(M_PI * remainder(x, 2)); }
template <class T> T cospi(T x) { return cos(M_PI * remainder(x, 2)); }
inline float rsqrt(float x) { return 1 / sqrt(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }

struct Dimensions { unsigned x; };
static Dimensions threadIdx, blockIdx, blockDim, gridDim;

namespace host {
struct Thread {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(1 << 18);
  long arrival_count = 0;
  bool is_finished = false;
  char mailbox[2][8];
};
static ucontext_t scheduler;
static std::vector<Thread> threads;
static long event_count;
static void (*entry_point)();

inline void wait_for_threads(int first, int count) {
  Thread& self = threads[threadIdx.x];
  ++self.arrival_count, ++event_count;
  for (int k = first; k < first + count; ++k)
    while (threads[k].arrival_count < self.arrival_count) swapcontext(&self.context, &scheduler);
}

inline int get_first_thread(unsigned mask) { return threadIdx.x / 32 * 32 + __builtin_ctz(mask); }

template <class T> T exchange(unsigned mask, T value, int source) {
  const int parity = threads[threadIdx.x].arrival_count % 2;
  memcpy(threads[threadIdx.x].mailbox[parity], &value, sizeof(T));
  wait_for_threads(get_first_thread(mask), __builtin_popcount(mask));
  memcpy(&value, threads[source].mailbox[parity], sizeof(T));
  return value;
}

static void run_thread() {
  entry_point();
  threads[threadIdx.x].is_finished = true, ++event_count;
}

// Returns whether every thread finished. Odd blocks run their threads in reverse order.
inline bool run_grid(void (*kernel)(), unsigned block_count, unsigned block_size) {
  entry_point = kernel, gridDim.x = block_count, blockDim.x = block_size;
  threads.resize(block_size);
  for (blockIdx.x = 0; blockIdx.x < block_count; ++blockIdx.x) {
    for (Thread& thread : threads) {
      thread.arrival_count = 0, thread.is_finished = false;
      getcontext(&thread.context);
      thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
      thread.context.uc_link = &scheduler;
      makecontext(&thread.context, run_thread, 0);
    }
    for (bool is_running = true; is_running;) {
      const long previous_count = event_count;
      is_running = false;
      for (unsigned k = 0; k < block_size; ++k) {
        threadIdx.x = blockIdx.x % 2 ? block_size - 1 - k : k;
        if (threads[threadIdx.x].is_finished) continue;
        is_running = true;
        swapcontext(&scheduler, &threads[threadIdx.x].context);
      }
      if (is_running && event_count == previous_count) return false;
    }
  }
  return true;
}
}  // namespace host

inline void __syncthreads() { host::wait_for_threads(0, blockDim.x); }
inline void __syncwarp(unsigned mask) {
  host::wait_for_threads(host::get_first_thread(mask), __builtin_popcount(mask));
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance, int) {
  return host::exchange(mask, value, threadIdx.x ^ distance);
}
template <class T> T __shfl_sync(unsigned mask, T value, int lane, int width) {
  return host::exchange(mask, value, threadIdx.x / width * width + lane);
}
