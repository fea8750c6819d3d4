// Sanitizers do not support switching stacks, so this file is built without them.
//
// Blocks run last to first, and each warp runs as far as it can before the next one starts. That
// order exposes a missing barrier, or a reliance on the order of blocks.
#include "kernels/cuda/testing/grid_runner.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdlib>

#include "kernels/cuda/kernel/abi.h"

// Other fibers run during calls to these functions, so interprocedural analysis must not assume
// that they leave any state unchanged.
#if __has_cpp_attribute(gnu::noipa)
#define HP_OPAQUE gnu::noipa
#else
#define HP_OPAQUE gnu::noinline
#endif

namespace halfpipe::cuda::fake {
namespace {

using kernel::kBlockThreads;
using kernel::kWarpThreads;

constexpr size_t kStackBytes = size_t{256} << 10;

enum class State : uint8_t { kExchanging, kAtBarrier, kDone };

// The buffer of __builtin_setjmp. Unlike swapcontext(), switching by it makes no system call.
struct Resumption {
  void* words[5];
};

struct Fiber {
  Resumption resumption;
  bool started;
  State state;
  int mask;
  long long offered;
  long long received;
};

struct Grid {
  Resumption scheduler;
  Fiber fibers[kBlockThreads];
  kernel::HostThread host;
  const kernel::HostKernel* kernel;
  const void* parameter;
  const Range* memory;
  size_t ranges;
  const char* error;
};

Grid grid;

[[HP_OPAQUE, noreturn]] void JumpTo(Resumption& target) { __builtin_longjmp(target.words, 1); }

[[HP_OPAQUE]] void Suspend(State state) {
  Fiber& fiber = grid.fibers[grid.host.thread];
  fiber.state = state;
  if (__builtin_setjmp(fiber.resumption.words) == 0) JumpTo(grid.scheduler);
}

void FiberMain() {
  for (;;) {
    grid.kernel->run(&grid.host, grid.parameter);
    Suspend(State::kDone);
  }
}

[[HP_OPAQUE]] void Start(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_size = kStackBytes;
  context.uc_stack.ss_sp =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (context.uc_stack.ss_sp == MAP_FAILED) std::abort();
  makecontext(&context, FiberMain, 0);
  fiber.started = true;
  setcontext(&context);
}

[[HP_OPAQUE]] void Resume(int thread) {
  grid.host.thread = thread;
  if (__builtin_setjmp(grid.scheduler.words) != 0) return;
  Fiber& fiber = grid.fibers[thread];
  if (!fiber.started) Start(fiber);
  JumpTo(fiber.resumption);
}

void SyncBlock() { Suspend(State::kAtBarrier); }

long long Exchange(long long value, int mask) {
  Fiber& fiber = grid.fibers[grid.host.thread];
  fiber.offered = value;
  fiber.mask = mask;
  Suspend(State::kExchanging);
  return fiber.received;
}

void CheckAccess(long long address, long long bytes, long long alignment) {
  size_t low = 0;
  for (size_t high = grid.ranges; low < high;) {
    const size_t middle = (low + high) / 2;
    if (grid.memory[middle].begin <= address) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  if (low == 0 || address + bytes > grid.memory[low - 1].end) grid.error = "an illegal address";
  if (address % alignment != 0) grid.error = "a misaligned address";
  if (grid.error != nullptr) JumpTo(grid.scheduler);
}

// Runs a warp until all its threads are at a barrier, or all are done.
State RunWarp(int first) {
  Fiber* warp = grid.fibers + first;
  for (;;) {
    for (int lane = kWarpThreads; lane-- > 0 && grid.error == nullptr;) Resume(first + lane);
    for (int lane = 0; lane < kWarpThreads && grid.error == nullptr; ++lane) {
      if (warp[lane].state != warp[0].state) grid.error = "a warp that parts at an exchange";
    }
    if (grid.error != nullptr || warp[0].state != State::kExchanging) return warp[0].state;
    for (int lane = 0; lane < kWarpThreads; ++lane) {
      if (warp[lane].mask >= kWarpThreads) grid.error = "an exchange beyond the warp";
      warp[lane].received = warp[(lane ^ warp[lane].mask) % kWarpThreads].offered;
    }
  }
}

void RunBlock() {
  while (grid.error == nullptr) {
    int done = 0;
    for (int first = 0; first < kBlockThreads; first += kWarpThreads) {
      if (RunWarp(first) == State::kDone) done += kWarpThreads;
    }
    if (done == kBlockThreads) return;
    if (done > 0 && grid.error == nullptr) grid.error = "a barrier that some threads never reach";
  }
}

}  // namespace

const char* RunGrid(const kernel::HostKernel& kernel, const void* parameter, int64_t blocks,
                    std::span<const Range> memory) {
  grid.kernel = &kernel;
  grid.parameter = parameter;
  grid.memory = memory.data();
  grid.ranges = memory.size();
  grid.error = nullptr;
  grid.host = {0, blocks, blocks, SyncBlock, Exchange, CheckAccess};
  while (grid.host.block-- > 0 && grid.error == nullptr) RunBlock();
  // After an error, fibers that stopped halfway are abandoned, and their stacks leak.
  for (Fiber& fiber : grid.fibers) fiber.started = fiber.started && grid.error == nullptr;
  return grid.error;
}

}  // namespace halfpipe::cuda::fake
