// Which products Halfpipe's own kernels take, and what the fake sees of them. KernelSuite checks
// their results.
#include <string>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/cuda/testing/fake_gpus.h"
#include "kernels/cuda/testing/product_suite.h"
#include "kernels/cuda/testing/programs.h"

namespace halfpipe::cuda {
namespace {

class ProductKernelsTest : public ::testing::Test {
 protected:
  ~ProductKernelsTest() override { fake::SetFaults({}); }

  static NamedTensors Operands(const Shape& x, const Shape& w) {
    return {{"x", RandomIntegers({DType::kF16, x}, 1)}, {"w", RandomIntegers({DType::kF16, w}, 2)}};
  }

  static fake::Counts Check(Device& gpu, const std::string& program, const NamedTensors& inputs) {
    fake::SetFaults({});
    EXPECT_EQ(DifferenceOn(gpu, program, inputs), "");
    return fake::GetCounts();
  }
};

TEST_F(ProductKernelsTest, AProductAndItsTapeAreOneLaunchWithoutBankConflicts) {
  for (const FastPath path : kTileKernels) {
    const auto gpu = fake::OpenGpu(0, OnlyProductKernels({path}));
    for (const char* program : {"f32(x @ w.T)", "f32(x.T @ w)"}) {
      const fake::Counts counts = Check(*gpu, program, Operands({72, 72}, {72, 72}));
      EXPECT_EQ(counts.launches, 1) << NameOf(path);
      EXPECT_EQ(counts.products, 0) << NameOf(path);
      const ptx::BankConflicts& extra = counts.bank_conflicts;
      EXPECT_EQ(extra.ldmatrix + extra.cp_async + extra.loads + extra.stores, 0) << NameOf(path);
    }
  }
  const auto gpu = fake::OpenGpu(2, OnlyProductKernels({FastPath::kFewRowProduct}));
  for (const char* program : {"f32(x @ w.T)", "f32(x @ w)"}) {
    const fake::Counts counts = Check(*gpu, program, Operands({16, 72}, {72, 72}));
    EXPECT_EQ(counts.launches, 1);
    EXPECT_EQ(counts.products, 0);
  }
}

TEST_F(ProductKernelsTest, ABlockOfWarpgroupsGoesThroughSeveralTiles) {
  for (const FastPath path : {FastPath::kWarpgroupProduct, FastPath::kWideWarpgroupProduct}) {
    const auto cublas = fake::OpenGpu(0, OnlyProductKernels({}));
    fake::SetFaults({.multiprocessors = 1});
    const auto gpu = fake::OpenGpu(0, OnlyProductKernels({path}));
    // A tile has fewer steps than the ring has stages, and then more.
    // The first product has more than one strip of tiles.
    for (const NamedTensors& inputs :
         {Operands({2100, 16}, {264, 16}), Operands({260, 648}, {256, 648})}) {
      const auto run = [&](Device& device) {
        return RunProgram(device, "y = f32(x @ w.T)", inputs).value().at("y");
      };
      EXPECT_EQ(FirstDifference(run(*gpu), run(*cublas)), "") << NameOf(path);
    }
  }
}

TEST_F(ProductKernelsTest, WhatTheKernelsCannotAddressGoesToCublas) {
  const auto gpu = fake::OpenGpu(0, {.times_products = false});
  for (const char* program : {"x[:, 1:17] @ w[:, :16].T", "x[:, ::2] @ w[:, ::2].T",
                              "bf16(x) @ w.T", "reshape(x, [24, 20]) @ w"}) {
    EXPECT_GT(Check(*gpu, program, Operands({20, 24}, {20, 24})).products, 0) << program;
  }
}

TEST_F(ProductKernelsTest, EachClassOfShapeIsTimedOnce) {
  const auto gpu = fake::OpenGpu(2);
  const auto products = [&](int64_t rows) {
    return Check(*gpu, "relu(x @ w.T)", Operands({rows, 16}, {24, 16})).products;
  };
  EXPECT_GT(products(20), 0);
  // On the fake, one launch beats two.
  EXPECT_EQ(products(20), 0);
  EXPECT_EQ(products(31), 0);
  EXPECT_GT(products(33), 0);
}

TEST_F(ProductKernelsTest, ASlowRouteIsTimedOnlyTwice) {
  // cuBLASLt takes one batch axis, so it needs many calls for these three.
  const NamedTensors inputs = Operands({4, 1, 4, 2, 8}, {1, 4, 4, 8, 8});
  const int64_t once = Check(*fake::OpenGpu(2, OnlyProductKernels({})), "x @ w", inputs).products;
  EXPECT_GT(once, 10);
  EXPECT_EQ(Check(*fake::OpenGpu(2), "x @ w", inputs).products, 2 * once);
}

TEST_F(ProductKernelsTest, TheKernelServesWhileThereIsNoMemoryToTimeCublas) {
  // Without an arena, cuBLASLt's sums need an allocation of 256 KiB.
  const auto gpu = fake::OpenGpu(2, {.packed_bytes = 0});
  const NamedTensors inputs = Operands({256, 8}, {256, 8});
  const int64_t spare_bytes = fake::Faults().memory_bytes - gpu->memory().used_bytes;
  fake::SetFaults({.stolen_bytes = spare_bytes - (200 << 10)});
  EXPECT_EQ(DifferenceOn(*gpu, "x @ w.T > 0", inputs), "");
  EXPECT_EQ(fake::GetCounts().products, 0);
  EXPECT_GT(Check(*gpu, "x @ w.T > 0", inputs).products, 0);
}

TEST_F(ProductKernelsTest, CublasServesWhereItIsFaster) {
  const auto gpu = fake::OpenGpu(2);
  for (int call = 0; call < 2; ++call) {
    fake::SetFaults({.has_slow_kernels = true});
    EXPECT_EQ(DifferenceOn(*gpu, "x @ w.T", Operands({20, 16}, {24, 16})), "");
  }
  EXPECT_EQ(fake::GetCounts().launches, 0);
  EXPECT_EQ(fake::GetCounts().products, 1);
}

TEST_F(ProductKernelsTest, OnlyIndependentSiblingsShareALaunch) {
  const auto gpu = fake::OpenGpu(2, {.times_products = false});
  const NamedTensors inputs = Operands({20, 16}, {4, 16, 16});
  const auto launches = [&](const char* program) { return Check(*gpu, program, inputs).launches; };
  EXPECT_EQ(launches("a, b, c = x @ w[0], x @ w[1], x @ w[2]; return a, b, c"), 1);
  EXPECT_EQ(launches("a, b, c, d = x @ w[0], x @ w[1], x @ w[2], x @ w[3]; return a, b, c, d"), 2);
  EXPECT_EQ(launches("x @ w[0] @ w[1]"), 2);
}

struct Mistake {
  FastPath path;
  fake::PlantedFault fault;
  const char* symptom;
};

TEST_F(ProductKernelsTest, APlantedMistakeShows) {
  for (const Mistake& mistake :
       {Mistake{FastPath::kTiledProduct, {"a[i], b[0], b[1]", "a[i], b[0], b[2]"}, "element"},
        Mistake{FastPath::kTiledProduct, {"SyncBlock();  // every thread's copies", "//"}, "race"},
        Mistake{FastPath::kTiledProduct, {"AwaitCopies<kStages - 2>();", ""}, "a copy in flight"},
        Mistake{FastPath::kWarpgroupProduct, {"8 * kTileRowBytes;", "4 * kTileRowBytes;"}, ""},
        Mistake{FastPath::kWarpgroupProduct, {"SyncBlock();  // so have those", "//"}, "race"},
        Mistake{FastPath::kWarpgroupProduct,
                {"AwaitPhase(BarrierOf(stage), parity);", ""},
                "a copy in flight"}}) {
    fake::SetFaults({.planted = mistake.fault});
    const auto gpu = fake::OpenGpu(0, OnlyProductKernels({mistake.path}));
    const std::string difference =
        DifferenceOn(*gpu, "f32(x @ w.T)", Operands({64, 264}, {64, 264}));
    EXPECT_NE(difference, "") << mistake.fault.right;
    EXPECT_THAT(absl::StrCat(fake::GetCounts().kernel_error, difference),
                ::testing::HasSubstr(mistake.symptom));
  }
}

}  // namespace
}  // namespace halfpipe::cuda
