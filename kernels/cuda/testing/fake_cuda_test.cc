// The fake is worth something only if it shows the mistakes that a GPU would punish.
#include "kernels/cuda/testing/fake_cuda.h"

#include <array>
#include <bit>
#include <memory>
#include <string>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest-spi.h"
#include "gtest/gtest.h"
#include "kernels/base/status_macros.h"
#include "kernels/cuda/codegen/kernel_source.h"
#include "kernels/cuda/driver/stream.h"

namespace halfpipe::cuda {
namespace {

std::unique_ptr<Context> OpenContext() {
  fake::SetFaults({});
  return Context::Open(fake::FakeDriver(), 0, [] { return false; }).value();
}

class FakeCudaTest : public ::testing::Test {
 protected:
  void TearDown() override { fake::SetFaults({}); }

  // Runs a kernel in which `word` is the address of 256 bytes.
  absl::Status RunKernel(absl::string_view body, const Grid& grid = {}) {
    const std::string source = absl::StrCat(
        "#include \"kernels/cuda/kernel/lanes.h\"\nusing namespace halfpipe::kernel;\n",
        "HP_KERNEL void ", kKernelName, "(HP_PARAMETER Word word) {", body, "}\n");
    const auto cubin = Compiler(context_->driver(), 0).Compile(source, 90).value();
    Word word = memory_.address();
    HP_RETURN_IF_ERROR(first_->Launch(Kernel::Load(*context_, cubin).value(), grid, BytesOf(word)));
    return first_->Wait();
  }

  int Read(Stream& stream) {
    int value = 0;
    EXPECT_TRUE(stream.Download(&value, memory_.address(), sizeof value).ok());
    return value;
  }

  const std::unique_ptr<Context> context_ = OpenContext();
  const Context::Scope scope_{*context_};
  const std::unique_ptr<Stream> first_ = Stream::Create(*context_, 256).value();
  const std::unique_ptr<Stream> second_ = Stream::Create(*context_, 256).value();
  const DeviceMemory memory_ = context_->Allocate(256).value();
};

TEST_F(FakeCudaTest, AnotherStreamSeesGarbageUntilSomebodyWaits) {
  const int value = 7;
  ASSERT_TRUE(first_->Upload(memory_.address(), &value, sizeof value).ok());
  EXPECT_EQ(Read(*second_), -1);
  ASSERT_TRUE(first_->Wait().ok());
  EXPECT_EQ(Read(*second_), value);
}

TEST_F(FakeCudaTest, MemoryDoesNotExistBeforeItsStreamGetsThere) {
  const DeviceMemory scratch = first_->Scratch(16).value();
  ASSERT_TRUE(second_->Clear(scratch).ok());
  EXPECT_NONFATAL_FAILURE(second_->Wait().IgnoreError(), "no memory to clear");
}

TEST_F(FakeCudaTest, AMissingBarrierShows) {
  constexpr absl::string_view kWrite =
      "HP_SHARED int shared; if (ThreadInBlock() == 255) shared = 7;";
  constexpr absl::string_view kRead =
      "if (ThreadInBlock() == 0) Global<int>(word) = shared; "
      "SyncBlock(); shared = 0;";
  ASSERT_TRUE(RunKernel(absl::StrCat(kWrite, "SyncBlock();", kRead)).ok());
  EXPECT_EQ(Read(*first_), 7);
  EXPECT_NONFATAL_FAILURE(RunKernel(absl::StrCat(kWrite, kRead)).IgnoreError(), "a race");
}

TEST_F(FakeCudaTest, AWriteBeyondABlockPoisonsTheContext) {
  EXPECT_NONFATAL_FAILURE(RunKernel("Global<int>(word + 256) = 1;").IgnoreError(),
                          "an illegal address");
  EXPECT_TRUE(absl::IsUnavailable(context_->health()));
}

TEST_F(FakeCudaTest, AMisalignedPacketShows) {
  EXPECT_NONFATAL_FAILURE(RunKernel("Global<Packet<F16, 8>>(word + 8) = {};").IgnoreError(),
                          "a misaligned address");
}

TEST_F(FakeCudaTest, ALaunchMustFitItsKernelAndItsGpu) {
  constexpr absl::string_view kBody =
      "HP_SHARED int s[256]; s[ThreadInBlock()] = word; SyncBlock(); Global<int>(word) = s[word & "
      "7];";
  const int most = context_->properties().block_shared_bytes - 1024;
  EXPECT_TRUE(RunKernel(kBody, {.threads = 33, .shared_bytes = most}).ok());
  EXPECT_NONFATAL_FAILURE(RunKernel(kBody, {.shared_bytes = most + 1}).IgnoreError(), "a launch");
  EXPECT_NONFATAL_FAILURE(RunKernel(kBody, {.threads = 257}).IgnoreError(), "a launch");
}

TEST_F(FakeCudaTest, APlantedFaultFailsItsKernelButNotTheTest) {
  fake::SetFaults(
      {.planted = {"__cvta_global_to_generic(address)", "__cvta_global_to_generic(address + 2)"}});
  EXPECT_FALSE(RunKernel("Global<int>(word) = 1;").ok());
  EXPECT_THAT(fake::GetCounts().kernel_error, ::testing::HasSubstr("misaligned"));
}

TEST_F(FakeCudaTest, KernelsMayBeOnlyCounted) {
  fake::SetFaults({.skips_kernels = true});
  ASSERT_TRUE(RunKernel("Global<int>(word) = 1;").ok());
  EXPECT_EQ(fake::GetCounts().launches, 1);
  EXPECT_EQ(Read(*first_), -1);
}

TEST_F(FakeCudaTest, ATensorMapHasTheRealLimits) {
  const auto encode = [&](Word offset, cuuint64_t stride, std::array<cuuint32_t, 2> box) {
    const std::array<cuuint64_t, 2> sizes = {8, 4};
    const std::array<cuuint32_t, 2> steps = {1, 1};
    alignas(128) CUtensorMap map;
    return context_->driver().cuTensorMapEncodeTiled(
        &map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, std::bit_cast<void*>(memory_.address() + offset),
        sizes.data(), &stride, box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
        CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  EXPECT_EQ(encode(16, 16, {64, 256}), CUDA_SUCCESS);
  EXPECT_NONFATAL_FAILURE(encode(8, 16, {64, 256}), "a misaligned address");
  EXPECT_NONFATAL_FAILURE(encode(16, 24, {64, 256}), "a stride");
  EXPECT_NONFATAL_FAILURE(encode(16, 16, {64, 257}), "a box out of range");
  EXPECT_NONFATAL_FAILURE(encode(16, 16, {72, 256}), "rows of a wrong size");
}

}  // namespace
}  // namespace halfpipe::cuda
