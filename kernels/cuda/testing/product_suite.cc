// The tests of KernelSuite for Halfpipe's own product kernels. Their sums are of small integers,
// and so must equal cuBLASLt's, which the rest of the suite compares with the interpreter's.
#include "kernels/cuda/testing/product_suite.h"

#include <limits>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/testing/kernel_suite.h"
#include "kernels/cuda/testing/programs.h"
#include "kernels/runtime/errors.h"

namespace halfpipe::cuda {
namespace {

constexpr const char* kNoKernel = "this GPU has no such kernel";

class KernelBesideCublas {
 public:
  KernelBesideCublas(const KernelSuiteOptions& options, FastPath kernel)
      : kernel_(options.open(OnlyProductKernels({kernel}))),
        cublas_(options.open(OnlyProductKernels({}))) {}

  Device& kernel() const { return *kernel_; }

  void ExpectSame(const std::string& program, const NamedTensors& inputs) const {
    const NamedTensors want = RunProgram(*cublas_, program, inputs).value();
    const absl::StatusOr<NamedTensors> got = RunProgram(*kernel_, program, inputs);
    ASSERT_EQ(got.status(), absl::OkStatus()) << program;
    for (const auto& [name, tensor] : want) {
      EXPECT_EQ(FirstDifference(got->at(name), tensor), "") << name << " in " << program;
    }
  }

 private:
  const std::unique_ptr<Device> kernel_;
  const std::unique_ptr<Device> cublas_;
};

// Small integers in the corner of a larger matrix, whose other elements are NaN. A kernel that
// reads beyond that corner spoils its sums.
Tensor Framed(DType dtype, int64_t rows, int64_t columns, uint64_t seed) {
  const Shape shape = {rows + 3, RoundUp(columns + 1, 8)};
  const Tensor integers = RandomIntegers({dtype, shape}, seed);
  std::vector<double> values(integers.elements(), std::numeric_limits<double>::quiet_NaN());
  for (int64_t i = 0; i < rows * shape[1]; ++i) {
    if (i % shape[1] < columns) values[i] = integers.ValueAt(i);
  }
  return Tensor::FromValues({dtype, shape}, values).value();
}

struct FramedProduct {
  FramedProduct(DType dtype, int64_t m, int64_t n, int64_t k, bool left_along_depth,
                bool right_along_depth) {
    const auto operand = [&](const char* name, int64_t rows, int64_t columns, bool transposed) {
      if (transposed) std::swap(rows, columns);
      inputs[name] = Framed(dtype, rows, columns, inputs.size() + m);
      return absl::StrCat(name, "[:", rows, ", :", columns, transposed ? "].T" : "]");
    };
    const std::string left = operand("a", m, k, !left_along_depth);
    program = absl::StrCat("f32(", left, " @ ", operand("b", k, n, right_along_depth), ")");
  }

  NamedTensors inputs;
  std::string program;
};

}  // namespace

TEST_P(KernelSuite, TileKernelsTakeEveryLayoutAndEdge) {
  if (!GetParam().fast_paths.Has(FastPath::kTiledProduct)) GTEST_SKIP() << kNoKernel;
  for (const FastPath path : kTileKernels) {
    if (!GetParam().fast_paths.Has(path)) continue;
    const KernelBesideCublas devices(GetParam(), path);
    for (const int layout : {0, 1, 2, 3}) {
      // K is less than a stage, and more than the whole ring. No size is a multiple of anything.
      for (const auto& [m, n, k] : {std::array{131, 267, 21}, {67, 75, 333}}) {
        const FramedProduct product(layout % 3 == 0 ? DType::kF16 : DType::kBf16, m, n, k,
                                    layout < 2, layout % 2 == 0);
        devices.ExpectSame(product.program, product.inputs);
      }
    }
  }
}

TEST_P(KernelSuite, TheFewRowKernelTakesEveryLayoutAndEdge) {
  if (!GetParam().fast_paths.Has(FastPath::kFewRowProduct)) GTEST_SKIP() << kNoKernel;
  const KernelBesideCublas devices(GetParam(), FastPath::kFewRowProduct);
  for (const bool along_depth : {true, false}) {
    // K is split among 1, 2, 4 and 8 warps.
    for (const auto& [m, n, k] :
         {std::array{1, 536, 8}, {16, 200, 56}, {9, 72, 200}, {8, 24, 408}, {3, 136, 1096}}) {
      const FramedProduct product(along_depth ? DType::kF16 : DType::kBf16, m,
                                  along_depth ? n - 3 : n, k, true, along_depth);
      devices.ExpectSame(product.program, product.inputs);
    }
  }
}

TEST_P(KernelSuite, TheFewRowKernelWidensBytes) {
  if (!GetParam().fast_paths.Has(FastPath::kFewRowProduct)) GTEST_SKIP() << kNoKernel;
  const KernelBesideCublas devices(GetParam(), FastPath::kFewRowProduct);
  for (const DType dtype : {DType::kF16, DType::kBf16}) {
    for (const DType byte : {DType::kU8, DType::kI8}) {
      const bool along_depth = (dtype == DType::kF16) == (byte == DType::kI8);
      // The slice starts at a multiple of 8 bytes only.
      devices.ExpectSame(absl::StrCat("f32(x @ ", DTypeName(dtype),
                                      along_depth ? "(w)[1:70].T)" : "(w)[:, 8:80])"),
                         {{"x", RandomIntegers({dtype, {9, 200}}, 1)},
                          {"w", RandomIntegers({byte, {200, 200}}, 2, /*most=*/128)}});
    }
  }
}

TEST_P(KernelSuite, ProductKernelsRunAnyTapeOnAnyBatch) {
  if (!GetParam().fast_paths.Has(FastPath::kTiledProduct)) GTEST_SKIP() << kNoKernel;
  for (const auto& [path, rows] : {std::pair{FastPath::kFewRowProduct, 5},
                                   {FastPath::kTiledProduct, 20},
                                   {FastPath::kWarpgroupProduct, 66}}) {
    if (!GetParam().fast_paths.Has(path)) continue;
    const KernelBesideCublas devices(GetParam(), path);
    NamedTensors inputs = {{"x", RandomIntegers({DType::kF16, {2, 3, rows, 24}}, 1)},
                           {"w", RandomIntegers({DType::kF16, {2, 3, 72, 24}}, 2)},
                           {"r", RandomIntegers({DType::kF32, {3, rows, 72}}, 3)},
                           {"ids", RandomIntegers({DType::kI64, {72}}, 4)}};
    const std::string gathering = "x[0, 0] @ w[0, 0].T + w[0, 0, :4, 0][ids]";
    for (const std::string& program : std::vector<std::string>{
             "transpose(x @ w[:, :1].mT, [0, 2, 1, 3])",
             "s = x[0] @ w[1].mT; y = gelu(s + r); z = (s > r[0]).mT; return y, z",
             "x[1, 1] @ w[0].mT * r - arange(72)",
             // A tape this long takes one element at a time.
             "y = f32(x[0, 0] @ w[0, 0].T)\nfor i in range(9):\n  y = tanh(y) + r[0]\nreturn y",
             "v, i = topk(where(ids > 0, x[0, 0] @ w[0, 0].T, -inf), 3)", gathering}) {
      devices.ExpectSame(program, inputs);
    }
    inputs["ids"] = Tensor::FromValues({DType::kI64, {72}}, std::vector(72, 4.0)).value();
    EXPECT_EQ(RunProgram(devices.kernel(), gathering, inputs).status(), IndexOutOfRange(4, 4));
  }
}

TEST_P(KernelSuite, SiblingProductsGiveTheirOwnResults) {
  if (!GetParam().fast_paths.Has(FastPath::kTiledProduct)) GTEST_SKIP() << kNoKernel;
  for (const auto& [path, rows] : {std::pair{FastPath::kFewRowProduct, 5},
                                   {FastPath::kTiledProduct, 70},
                                   {FastPath::kWarpgroupProduct, 130}}) {
    if (!GetParam().fast_paths.Has(path)) continue;
    KernelBesideCublas(GetParam(), path)
        .ExpectSame(
            "def linear(i):\n  return x @ w[i].T * (i + 2) + w[i, :, 0]\n"
            "q, k, v = linear(0), linear(1), linear(2)\nreturn q, k, v",
            {{"x", RandomIntegers({DType::kF16, {rows, 24}}, 1)},
             {"w", RandomIntegers({DType::kF16, {3, 72, 24}}, 2)}});
  }
}

}  // namespace halfpipe::cuda
