// A fake CUDA for tests, which runs the generated kernels on the host. It says nothing about speed.
//
// Queued work runs only when somebody waits for it, fresh memory holds garbage, and whatever the
// real libraries forbid or leave undefined fails the current test.
#pragma once

#include <cstdint>

#include "kernels/cuda/driver/driver.h"

namespace halfpipe::cuda::fake {

// Even ordinals are sm_90. Odd ones are sm_75, which cannot multiply bf16.
inline constexpr int kGpuCount = 4;

Driver FakeDriver();

struct Faults {
  int gpu_count = kGpuCount;
  int driver_version = CUDA_VERSION;
  int64_t memory_bytes = int64_t{4} << 30;
  // The part of `memory_bytes` that another process takes, unseen by cuMemGetInfo().
  int64_t stolen_bytes = 0;
  bool refuses_half_products = false;
  // The ordinal whose f32 products are made in TF32.
  int tf32_gpu = -1;
  // After this many more calls that can fail, one fails with `error`.
  int64_t calls_until_error = -1;
  CUresult error = CUDA_SUCCESS;
};

struct Counts {
  int64_t fallible_calls = 0;
  int64_t launches = 0;
  int64_t products = 0;
  int64_t modules_loaded = 0;
  int64_t uploaded_bytes = 0;
  int64_t downloaded_bytes = 0;
  int64_t peak_bytes = 0;
};

// Also resets the counts.
void SetFaults(const Faults& faults);
Counts GetCounts();
// As after an illegal access: every call fails until the context is released.
void Poison(int ordinal);

}  // namespace halfpipe::cuda::fake
