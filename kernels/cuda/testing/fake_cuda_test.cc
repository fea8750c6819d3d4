// The fake is worth something only if it shows the mistakes that a GPU would punish.
#include "kernels/cuda/testing/fake_cuda.h"

#include <memory>
#include <string>

#include "absl/strings/str_cat.h"
#include "gtest/gtest-spi.h"
#include "gtest/gtest.h"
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
  // Runs one block of a kernel in which `word` is the address of 256 bytes.
  absl::Status RunKernel(absl::string_view body) {
    const std::string source = absl::StrCat(
        "#include \"kernels/cuda/kernel/lanes.h\"\nusing namespace halfpipe::kernel;\n",
        "HP_KERNEL void ", kKernelName, "(HP_PARAMETER Word word) {", body, "}\n");
    const auto cubin = Compiler(context_->driver(), 0).Compile(source, 90).value();
    Word word = memory_.address();
    EXPECT_TRUE(first_->Launch(Kernel::Load(*context_, cubin).value(), {}, BytesOf(word)).ok());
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

}  // namespace
}  // namespace halfpipe::cuda
