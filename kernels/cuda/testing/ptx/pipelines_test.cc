// Two small pipelined products, and the faults that each must not survive.
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/cuda/testing/ptx/host_kernel.h"

namespace halfpipe::cuda::ptx {
namespace {

using ::testing::HasSubstr;

// c[32, 16] = a[32, 256] * b[16, 256].T, by two warps, through two stages of depth 64.
constexpr char kAmpereProduct[] = R"cuda(
#include "kernels/cuda/kernel/tensor_core.h"
using namespace halfpipe::kernel;

HP_DEVICE SharedAddress At(int step, int row, int chunk) {
  return DynamicShared() + (step % 2 * 48 + row) * 128 + (chunk ^ row % 8) * 16;
}

HP_DEVICE void Fetch(Word a, Word b, int step) {
  for (int i = threadIdx.x; i < 48 * 8 && step < 4; i += 64) {
    const int row = i / 8;
    const Word source = row < 32 ? a + row * 512 : b + (row - 32) * 512;
    CopyAsync(At(step, row, i % 8), source + step * 128 + i % 8 * 16, 16);
  }
  CommitCopies();
}

extern "C" __global__ void k(Word a, Word b, float* c) {
  const int lane = threadIdx.x % 32, top = threadIdx.x / 32 * 16;
  float sums[2][4] = {};
  Fetch(a, b, 0);
  for (int step = 0; step < 4; ++step) {
    Fetch(a, b, step + 1);
    AwaitCopies<1>();
    SyncBlock();  // landed
    for (int chunk = 0; chunk < 8; chunk += 2) {
      unsigned x[4], y[4];
      LoadMatrices<false>(x, At(step, top + lane % 16, chunk + lane / 16));
      LoadMatrices<false>(y, At(step, 32 + lane % 16, chunk + lane / 16));
      MultiplyAdd<F16>(sums[0], x, y[0], y[2]);
      MultiplyAdd<F16>(sums[1], x, y[1], y[3]);
    }
    SyncBlock();  // read
  }
  for (int i = 0; i < 8; ++i) {
    c[(top + lane / 4 + i / 2 % 2 * 8) * 16 + i / 4 * 8 + lane % 4 * 2 + i % 2] = sums[i / 4][i % 4];
  }
}
)cuda";

// c[64, 8] = a[64, 232] * b[8, 232].T. A fifth warp feeds a warpgroup through two stages, and the
// tensor maps fill the last step with zeros.
constexpr char kHopperProduct[] = R"cuda(
struct alignas(64) Map { char bytes[128]; };
#define ASM(text, ...) asm volatile(text :: __VA_ARGS__ : "memory")

__device__ void Await(unsigned barrier, int parity) {
  ASM("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
      "@!p bra again; }", "r"(barrier), "r"(parity));
}

__device__ void Fetch(unsigned target, const Map& map, int step, unsigned barrier) {
  ASM("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];", "r"(target), "l"(&map), "r"(step * 64), "r"(0), "r"(barrier));
}

__device__ long long Describe(unsigned address) { return 1LL << 62 | 64LL << 32 | address >> 4; }

extern "C" __global__ void k(const __grid_constant__ Map a, const __grid_constant__ Map b, float* c) {
  extern __shared__ __align__(1024) char shared[];
  const unsigned tiles = __cvta_generic_to_shared(shared), full = tiles + 18432, empty = full + 16;
  const int t = threadIdx.x;
  if (t < 4) ASM("mbarrier.init.shared::cta.b64 [%0], 1;", "r"(full + 8 * t));
  ASM("fence.mbarrier_init.release.cluster;");
  __syncthreads();
  float d[4];
  for (int step = 0; step < 4; ++step) {
    const unsigned tile = tiles + step % 2 * 9216, slot = step % 2 * 8;
    if (t == 128) {
      ASM("prefetch.tensormap [%0];", "l"(&a));
      Await(empty + slot, step / 2 ^ 1);
      ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", "r"(full + slot),
          "r"(8192 + 1024));
      Fetch(tile, a, step, full + slot);
      Fetch(tile + 8192, b, step, full + slot);
    } else if (t < 128) {
      Await(full + slot, step / 2);
      ASM("wgmma.fence.sync.aligned;");
      for (int k = 0; k < 128; k += 32) {
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %6, 0;"
            "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16"
            " {%0, %1, %2, %3}, %4, %5, p, 1, 1, 0, 0; }"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "l"(Describe(tile + k)), "l"(Describe(tile + 8192 + k)), "r"(step + k));
      }
      ASM("wgmma.commit_group.sync.aligned;");
      ASM("wgmma.wait_group.sync.aligned 1;");
      if (t == 0 && step > 0) ASM("mbarrier.arrive.shared::cta.b64 _, [%0];", "r"(empty + (slot ^ 8)));
    }
  }
  if (t >= 128) return;
  asm volatile("wgmma.wait_group.sync.aligned 0;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]));
  for (int i = 0; i < 4; ++i) c[(t / 32 * 16 + t % 32 / 4 + i / 2 * 8) * 8 + t % 4 * 2 + i % 2] = d[i];
}
)cuda";

class PipelinesTest : public ::testing::Test {
 protected:
  void TearDown() override { fake::SetFaults({}); }

  // These return what went wrong with the fault planted, or "".
  std::string Ampere(const fake::PlantedFault& fault = {}) {
    ExactProduct product(32, 16, 256, false, false, true);
    launch_ = {};
    launch_.Pointer(product.a).Pointer(product.b);
    return Run(kAmpereProduct, 80, fault, product, {.threads = 64, .dynamic_shared_bytes = 12288});
  }

  std::string Hopper(const fake::PlantedFault& fault = {}) {
    ExactProduct product(64, 8, 232, true, false, true);
    launch_ = {};
    launch_.MatrixMap(product.a, 232, {64, 64}, CU_TENSOR_MAP_SWIZZLE_128B)
        .MatrixMap(product.b, 232, {64, 8}, CU_TENSOR_MAP_SWIZZLE_128B);
    return Run(kHopperProduct, 90, fault, product, {.threads = 160, .dynamic_shared_bytes = 18464});
  }

  std::string Run(const char* source, int architecture, const fake::PlantedFault& fault,
                  const ExactProduct& product, const Launch& grid) {
    fake::SetFaults({.planted = fault});
    std::vector<float> result(product.c.size());
    const absl::Status status =
        launch_.Pointer(result).Run(CompileToPtx(source, architecture), grid);
    if (!status.ok()) return std::string(status.message());
    return result == product.c ? "" : "a wrong result";
  }

  HostLaunch launch_;
};

TEST_F(PipelinesTest, BothAreRight) {
  EXPECT_EQ(Ampere(), "");
  EXPECT_EQ(Hopper(), "");
}

TEST_F(PipelinesTest, AWrongFragmentIndexShows) {
  EXPECT_EQ(Ampere({"y[0], y[2]", "y[0], y[1]"}), "a wrong result");
  EXPECT_EQ(Hopper({"1LL << 62", "2LL << 62"}), "a wrong result");
}

TEST_F(PipelinesTest, AMissingBarrierShows) {
  EXPECT_THAT(Ampere({"SyncBlock();  // landed", ""}), HasSubstr("a race"));
  EXPECT_THAT(Ampere({"SyncBlock();  // read", ""}), HasSubstr("a race"));
  EXPECT_THAT(Hopper({"__syncthreads();", ""}), HasSubstr("a race"));
}

TEST_F(PipelinesTest, AMissingWaitForACopyShows) {
  EXPECT_THAT(Ampere({"AwaitCopies<1>();", ""}), HasSubstr("a copy in flight"));
  EXPECT_THAT(Ampere({"AwaitCopies<1>", "AwaitCopies<2>"}), HasSubstr("a copy in flight"));
  EXPECT_THAT(Ampere({"cp.async.commit_group;", ""}), HasSubstr("a copy in flight"));
  EXPECT_THAT(Hopper({"Await(full + slot, step / 2);", ""}), HasSubstr("a race"));
}

TEST_F(PipelinesTest, AWrongCountOfBytesShows) {
  EXPECT_THAT(Hopper({"8192 + 1024", "8192"}), HasSubstr("a copy in flight"));
  EXPECT_THAT(Hopper({"8192 + 1024", "8192 + 2048"}), HasSubstr("a deadlock"));
}

TEST_F(PipelinesTest, AMissingWaitForAWgmmaShows) {
  EXPECT_THAT(Hopper({"aligned 1;", "aligned 2;"}),
              HasSubstr("a race in shared memory with the read"));
  EXPECT_EQ(Hopper({"aligned 0;", "aligned 1;"}), "a wrong result");
}

TEST_F(PipelinesTest, AStoreNeedsAProxyFenceBeforeABulkCopy) {
  constexpr char kBarrier[] = "__syncthreads();";
  EXPECT_THAT(Hopper({kBarrier, "shared[t] = 0; __syncthreads();"}), HasSubstr("no fence.proxy"));
  EXPECT_EQ(Hopper({kBarrier, R"(shared[t] = 0; ASM("fence.proxy.async;"); __syncthreads();)"}),
            "");
}

TEST_F(PipelinesTest, ASwizzleRemovesBankConflicts) {
  ASSERT_EQ(Ampere(), "");
  EXPECT_EQ(launch_.conflicts().ldmatrix, 0);
  EXPECT_EQ(launch_.conflicts().cp_async, 0);
  // Each of the 4 tiles of an ldmatrix then takes 8 passes.
  ASSERT_EQ(Ampere({"chunk ^ row % 8", "chunk"}), "");
  EXPECT_EQ(launch_.conflicts().ldmatrix, 2 * 4 * 4 * 2 * 4 * 7);
  ASSERT_EQ(Ampere({"row) * 128 + (chunk ^ row % 8) * 16", "row) * 16 + chunk * 1536"}), "");
  EXPECT_EQ(launch_.conflicts().ldmatrix, 0);
  EXPECT_EQ(launch_.conflicts().cp_async, 4 * 48 * 7);
}

}  // namespace
}  // namespace halfpipe::cuda::ptx
