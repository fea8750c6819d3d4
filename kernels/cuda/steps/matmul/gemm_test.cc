// cuBLASLt's known faults, each of which the fake rejects, and the cache of its algorithms.
#include "kernels/cuda/steps/matmul/gemm.h"

#include <memory>
#include <utility>

#include "gtest/gtest-spi.h"
#include "gtest/gtest.h"
#include "kernels/cuda/testing/fake_gpus.h"
#include "kernels/cuda/testing/programs.h"

namespace halfpipe::cuda {
namespace {

using enum DType;

constexpr int kFaultyCublas = 130201;
constexpr int kMendedCublas = 130300;

class GemmTest : public ::testing::Test {
 protected:
  ~GemmTest() override { fake::SetFaults({}); }

  // A GPU that reports this architecture. It can run products, but no kernels.
  static Driver DriverOf(int architecture, int cublas_version = kFaultyCublas) {
    fake::SetFaults({.cublas_version = cublas_version, .cublas_architecture = architecture});
    reported_architecture = architecture;
    queries = 0;
    Driver driver = fake::FakeDriver();
    driver.cuDeviceGetAttribute = [](int* value, CUdevice_attribute attribute, CUdevice device) {
      const CUresult result = fake::FakeDriver().cuDeviceGetAttribute(value, attribute, device);
      if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) {
        *value = reported_architecture / 10;
      }
      return result;
    };
    driver.cublasLtMatmulAlgoGetHeuristic = [](auto... arguments) {
      ++queries;
      return fake::FakeDriver().cublasLtMatmulAlgoGetHeuristic(arguments...);
    };
    return driver;
  }

  // The same, but it claims to have no faults.
  static Driver LyingDriverOf(int architecture) {
    Driver driver = DriverOf(architecture);
    driver.cublasLtGetVersion = [] { return size_t{kMendedCublas}; };
    return driver;
  }

  static std::shared_ptr<Gpu> Open(const Driver& driver) {
    return Gpu::Open(driver, 0, nullptr, {.streams = 1, .staging_bytes = 4096}).value();
  }

  // An aligned product whose result has one column, so that only `a` steps by its leading
  // dimension.
  static Gemm Column(int64_t rows) {
    const Gemm::Matrix matrix = {.dtype = kF16, .layout = {.leading = rows}};
    return {.m = rows, .n = 1, .k = 8, .a = matrix, .b = matrix, .d = matrix};
  }

  // `a` starts `offset` bytes into its block.
  static absl::Status Launch(Gpu& gpu, Gemm gemm, int offset = 0) {
    const DeviceMemory memory = gpu.context().Allocate(kMiB).value();
    gemm.a.address = memory.address() + offset;
    gemm.b.address = memory.address();
    gemm.d.address = memory.address() + kMiB / 2;
    return gpu.WithStream([&](Stream& stream) { return LaunchGemm({gpu, stream}, gemm); });
  }

  static inline int reported_architecture = 0;
  static inline int queries = 0;
};

TEST_F(GemmTest, AvoidsTheAlgorithmThatClashesOverTensorMemory) {
  for (const int architecture : {100, 110}) {
    const auto gpu = Open(DriverOf(architecture));
    EXPECT_EQ(Launch(*gpu, Column(8)), absl::OkStatus());
    EXPECT_EQ(queries, 1);
    // Here the first list holds nothing else.
    EXPECT_EQ(Launch(*gpu, Column(64)), absl::OkStatus());
    EXPECT_EQ(queries, 3);
  }
  EXPECT_NONFATAL_FAILURE(Launch(*Open(LyingDriverOf(100)), Column(8)).IgnoreError(),
                          "Tensor Memory");
}

TEST_F(GemmTest, AvoidsThatAlgorithmForALeadingDimensionOf2To31Bytes) {
  for (const auto matrix : {&Gemm::a, &Gemm::b, &Gemm::d}) {
    Gemm gemm = Column(64);
    gemm.k = 1;
    (gemm.*matrix).layout.leading = int64_t{1} << 30;
    EXPECT_EQ(Launch(*Open(DriverOf(90)), gemm), absl::OkStatus());
    EXPECT_NONFATAL_FAILURE(Launch(*Open(LyingDriverOf(90)), gemm).IgnoreError(), "2^31 bytes");
  }
}

// A second query would mean that it passed over the first list, which holds only that algorithm.
TEST_F(GemmTest, KeepsThatAlgorithmWhereItIsSound) {
  for (const auto& [architecture, version] :
       {std::pair(90, kFaultyCublas), {120, kFaultyCublas}, {100, kMendedCublas}}) {
    EXPECT_EQ(Launch(*Open(DriverOf(architecture, version)), Column(64)), absl::OkStatus());
    EXPECT_EQ(queries, 1);
  }
}

TEST_F(GemmTest, PassesNoBatchStrideOfZeroOnSm120) {
  const NamedTensors inputs = {{"a", RandomIntegers({kF16, {2, 1, 5, 8}}, 1)},
                               {"b", RandomIntegers({kF16, {2, 3, 8, 7}}, 2)}};
  // The products are of the longest axis that each GPU can batch.
  for (const auto& [architecture, products] : {std::pair(120, 3), {100, 2}}) {
    const auto gpu =
        OpenGpuDevice(DriverOf(architecture), 0, nullptr, {.switched_off = FastPaths::All()})
            .value();
    EXPECT_EQ(DifferenceOn(*gpu, "a @ b", inputs), "");
    EXPECT_EQ(fake::GetCounts().products, products);
  }

  Gemm gemm = Column(8);
  gemm.batches = 2;
  gemm.d.batch_stride = 8;
  EXPECT_NONFATAL_FAILURE(Launch(*Open(DriverOf(120)), gemm).IgnoreError(), "batch stride of 0");
}

TEST_F(GemmTest, AsksTheHeuristicOnceForEachShapeAndAlignment) {
  const auto gpu = Open(DriverOf(90));
  for (const int offset : {0, 256, 2, 6, 0}) {
    EXPECT_EQ(Launch(*gpu, Column(8), offset), absl::OkStatus());
  }
  EXPECT_EQ(queries, 2);
  EXPECT_EQ(fake::GetCounts().products, 5);

  fake::SetFaults({.refuses_half_products = true});
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(absl::IsUnimplemented(Launch(*gpu, Column(16))));
  EXPECT_EQ(queries, 3);
}

TEST_F(GemmTest, ForgetsTheOldestOfManyShapes) {
  const auto gpu = Open(DriverOf(90));
  const DeviceMemory memory = gpu->context().Allocate(kMiB).value();
  constexpr int kShapes = 2000;
  const absl::Status status = gpu->WithStream([&](Stream& stream) {
    absl::Status launched;
    for (int i = 0; i <= kShapes; ++i) {
      Gemm gemm = Column(8);
      gemm.a.address = gemm.b.address = gemm.d.address = memory.address();
      gemm.d.layout.leading += i % kShapes;
      launched.Update(LaunchGemm({*gpu, stream}, gemm));
    }
    return launched;
  });
  EXPECT_EQ(status, absl::OkStatus());
  EXPECT_EQ(queries, kShapes + 1);
}

}  // namespace
}  // namespace halfpipe::cuda
