#include "kernels/cuda/testing/kernel_suite.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/compiler/testing/random_program.h"
#include "kernels/cuda/lowering.h"
#include "kernels/cuda/testing/programs.h"
#include "kernels/ops/testing.h"
#include "kernels/runtime/errors.h"
#include "kernels/runtime/run.h"

#define EXPECT_RIGHT(...)                            \
  EXPECT_EQ(DifferenceOn(*usual_, __VA_ARGS__), ""); \
  EXPECT_EQ(DifferenceOn(*tiny_, __VA_ARGS__), "")

namespace halfpipe::cuda {

KernelSuite::KernelSuite() : usual_(GetParam().open({})), tiny_(GetParam().open(kTinyTuning)) {}

namespace {

using enum DType;

Tensor Floats(const std::vector<float>& values) {
  return Tensor::FromBytes({kF32, {std::ssize(values)}}, std::as_bytes(std::span(values))).value();
}

Tensor Integers(const std::vector<int64_t>& values) {
  return Tensor::FromBytes({kI64, {std::ssize(values)}}, std::as_bytes(std::span(values))).value();
}

Tensor EveryValue(DType half) {
  std::vector<uint16_t> bits(65536);
  std::iota(bits.begin(), bits.end(), 0);
  return Tensor::FromBytes({half, {65536}}, std::as_bytes(std::span(bits))).value();
}

// One output for each expression.
std::string AllOf(const std::vector<std::string>& expressions) {
  std::string program;
  std::vector<std::string> names;
  for (const std::string& expression : expressions) {
    names.push_back(absl::StrCat("out", names.size()));
    absl::StrAppend(&program, names.back(), " = ", expression, "\n");
  }
  return absl::StrCat(program, "return ", absl::StrJoin(names, ", "));
}

TEST_P(KernelSuite, MapsStartAndEndAtEveryAlignment) {
  for (const DType dtype : {kF16, kF32, kI64}) {
    const NamedTensors inputs = {{"a", RandomIntegers({dtype, {331}}, 1)}};
    for (int skip = 1; skip <= 8; ++skip) {
      EXPECT_RIGHT(absl::StrCat("s = a[", skip, ":] * a[:-", skip, "]; t = s > 1; return s, t"),
                   inputs);
    }
  }
}

TEST_P(KernelSuite, PositionsHave64Bits) {
  EXPECT_EQ(
      FirstDifference(RunToEnd(*usual_, JobFor("arange(2 ** 40)[5 :: 2 ** 38]", {})).value()[0],
                      Integers({5, 5 + (1LL << 38), 5 + (2LL << 38), 5 + (3LL << 38)})),
      "");
}

TEST_P(KernelSuite, ATapeMayHaveMoreArgumentsThanALaunchCarries) {
  // Neighbouring axes run in opposite directions, so none can be merged. A tape has bounded
  // length, and fma() packs the most loads into it.
  const std::string program =
      "b = a[::-1, :, ::-1, :, ::-1, :, ::-1]\ny = b[..., :2]\n"
      "for i in range(1, 70, 2):\n  y = fma(b[..., i:i + 2], b[..., i + 1:i + 3], y)\nreturn y";
  const NamedTensors inputs = {{"a", RandomIntegers({kF32, {2, 2, 2, 2, 2, 2, 2, 72}}, 1)}};
  const std::string sources = absl::StrJoin(Lower(*JobFor(program, inputs).plan, {})->sources, "");
  ASSERT_NE(sources.find("SpilledArguments"), std::string::npos);
  EXPECT_RIGHT(program, inputs);
}

TEST_P(KernelSuite, ProductsOfEveryLayoutAndType) {
  for (const auto& [left, right] :
       {std::pair{kF16, kF16}, {kBf16, kBf16}, {kF32, kF32}, {kF16, kF32}}) {
    const NamedTensors inputs = {{"a", RandomIntegers({left, {2, 3, 19, 19}}, 1)},
                                 {"b", RandomIntegers({right, {2, 3, 19, 19}}, 2)}};
    for (const char* program :
         {"a[0, 0] @ b[1, 2]", "a[0, 1].T @ b[0, 0]", "a[0, 0] @ b[0, 1].T", "a.mT @ b.mT",
          "a[0, 0, 1] @ b", "a @ b[0, 0, :, 2]", "a[0, 0, 3] @ b[0, 0, 4]", "a @ b[0, 0]",
          "a[:, :1] @ b[:1]", "a[..., 1:4, :9] @ b[..., 3:12, 2:]", "(a @ b).mT",
          "transpose(a, [0, 2, 1, 3]) @ transpose(b, [0, 2, 3, 1])", "f32(a @ b[0])",
          "a[0, ::-1] @ b[0, :, ::-1, ::2]", "relu(a[0, 0] @ b[0, 0].T + b[0, 0, 0])"}) {
      EXPECT_RIGHT(program, inputs);
    }
  }
}

TEST_P(KernelSuite, RowsOfEveryTeamSize) {
  for (const int64_t length : {2, 8, 17, 41, 130, 513, 2049, 4100}) {
    EXPECT_RIGHT(
        "top = max(a, -1, keepdims=True); s = sum(a - top, -1, keepdims=True)\n"
        "y = a * s; return top, y",
        {{"a", RandomIntegers({kF32, {length < 200 ? 35 : 3, length}}, 1)}});
  }
  const NamedTensors inputs = {{"a", RandomIntegers({kI32, {9, 4, 11}}, 1)}};
  EXPECT_RIGHT("sum(a, [0, 2]) + min(a, [0, 2])", inputs);
  EXPECT_RIGHT("max(a, 0)", inputs);
}

TEST_P(KernelSuite, TheBitsOfASumDependOnItsRowAlone) {
  const NamedTensors inputs = {{"a", RandomIntegers({kF32, {7, 1003}}, 1)}};
  for (Device* device : {usual_.get(), tiny_.get()}) {
    const Tensor all = RunToEnd(*device, JobFor("sum(a / 7, -1)", inputs)).value()[0];
    const Tensor some = RunToEnd(*device, JobFor("sum(a[5:] / 7, -1)", inputs)).value()[0];
    EXPECT_EQ(FirstDifference(some, all.Slice(5, {2})), "");
  }
}

TEST_P(KernelSuite, TopKForAnyK) {
  for (const int k : {1, 7, 32, 33, 300}) {
    const std::string end = absl::StrCat(", ", k, ")");
    EXPECT_RIGHT("v, i = topk(a" + end, {{"a", RandomIntegers({kI64, {2, 300}}, 1)}});
    // Zeros of both signs, infinities and NaN.
    EXPECT_RIGHT("v, i = topk(a / b" + end, {{"a", RandomIntegers({kF32, {2, 300}}, 1)},
                                             {"b", RandomIntegers({kF32, {300}}, 2)}});
    const NamedTensors search = {{"q", RandomIntegers({kF16, {3, 16}}, 1)},
                                 {"c", RandomIntegers({kF16, {300, 16}}, 2)}};
    EXPECT_RIGHT("v, i = topk(f32(q @ c.T)" + end, search);
    EXPECT_RIGHT("v, i = topk(where(c[:, 0] > 0, q @ c.T * 0.5, -inf)" + end, search);
  }
}

TEST_P(KernelSuite, EveryGatheredIndexIsChecked) {
  for (const char* program : {"t[ids]", "t[:, 0][ids]", "sum(t[ids], -1)"}) {
    NamedTensors inputs = {{"t", RandomIntegers({kF16, {9, 24}}, 1)}};
    std::vector<int64_t> ids(50, -9);
    for (const int64_t last : {int64_t{9}, int64_t{-10}, int64_t{1} << 62}) {
      ids.back() = last;
      inputs["ids"] = Integers(ids);
      EXPECT_EQ(RunToEnd(*tiny_, JobFor(program, inputs)).status(), IndexOutOfRange(last, 9));
    }
    ids.back() = 8;
    inputs["ids"] = Integers(ids);
    EXPECT_RIGHT(program, inputs);
  }
}

TEST_P(KernelSuite, RandomProgramsCutSmall) {
  for (int seed = 0; seed < GetParam().random_programs; ++seed) {
    const RandomProgram program = MakeRandomProgram(seed, {.max_size = 20, .max_elements = 3000});
    EXPECT_EQ(DifferenceOn(*tiny_, program.text, program.inputs), "") << "seed " << seed;
  }
}

TEST_P(KernelSuite, FunctionsRoundCorrectlyOnEvery16BitInput) {
  for (const DType dtype : {kF16, kBf16}) {
    for (const OpInfo& op : kOps) {
      if (!IsRoundedFunction(op.op)) continue;
      EXPECT_EQ(DifferenceOn(*usual_, absl::StrCat(op.name, "(x)"), {{"x", EveryValue(dtype)}},
                             Zeros::kSigned),
                "");
    }
  }
}

TEST_P(KernelSuite, FunctionsKeepTheirBoundInF32) {
  std::vector<Op> ops;
  std::vector<std::string> calls;
  for (const OpInfo& op : kOps) {
    if (!IsApproximate(op.op)) continue;
    ops.push_back(op.op);
    calls.push_back(absl::StrCat(op.name, op.arity() == 1 ? "(x)" : "(x, y)"));
  }
  for (int seed = 0; seed < GetParam().accuracy_seeds; ++seed) {
    const std::vector<float> x = AccuracySamples(seed);
    std::vector<float> y = x;
    std::ranges::rotate(y, y.begin() + 1 + seed % 40);
    const std::vector<Tensor> got =
        RunToEnd(*usual_, JobFor(AllOf(calls), {{"x", Floats(x)}, {"y", Floats(y)}})).value();
    for (size_t op = 0; op < ops.size(); ++op) {
      for (size_t i = 0; i < x.size(); ++i) {
        const float value = got[op].view<float>()[i];
        if (IsWithinBound(ops[op], value, ExactResult(ops[op], x[i], y[i]))) continue;
        ADD_FAILURE() << calls[op] << " is " << value << " at x = " << x[i] << ", y = " << y[i];
        break;
      }
    }
  }
}

TEST_P(KernelSuite, ExactOperationsOnAwkwardValues) {
  const NamedTensors inputs = {{"x", Floats(AwkwardFloats())}, {"n", Integers(AwkwardIntegers())}};
  EXPECT_RIGHT("y = x[:, None]\n" + AllOf({"x + y", "x * y - x", "x / y", "fma(x, y, x)",
                                           "maximum(x, y)", "minimum(x, y)", "x <= y", "x != y"}),
               inputs, Zeros::kSigned);
  EXPECT_RIGHT(AllOf({"sqrt(x)", "1 / -x", "relu(x)", "floor(x)", "ceil(x)", "round(x)", "trunc(x)",
                      "f16(x)", "bf16(x)", "f32(f16(x))", "i32(x)", "i64(x)", "isfinite(x)",
                      "f16(n)", "bf16(n)", "f32(n)", "i32(n)", "abs(n) * n"}),
               inputs, Zeros::kSigned);
}

}  // namespace
}  // namespace halfpipe::cuda
