// A reduction that the compiler cuts into blocks has the bits that one kernel gives it.
#include <gtest/gtest.h>

#include <string>

#include "kernels/cpu/cpu_device.h"
#include "kernels/runtime/testing/jobs.h"
#include "kernels/simd/testing.h"

namespace halfpipe::cpu {
namespace {

using enum DType;

HP_TEST_ON_EVERY_TARGET(SplitSums);

TEST_P(SplitSums, KeepTheirBits) {
  const NamedTensors inputs = {{"t", RandomReals({kF16, {9300, 5}}, 1)},
                               {"u", RandomReals({kF16, {12, 5}}, 2)}};
  const auto device = MakeCpuDevice(2);
  for (const std::string value :
       {"sum(t @ u.T, axis=0)", "mean(exp(u @ t.T), axis=1)", "sum(t @ u.T)", "sum(u @ t[:9216].T)",
        "sum(softmax(t @ u.T), axis=0)", "sum(sum(abs(t[:, None] - u), axis=-1))",
        "(t * 3).T @ (t - 1)", "(f32(t) * 1e-30).T @ (f32(t) * -1e-30)"}) {
    const std::string text = "f32(" + value + ")";
    SCOPED_TRACE(text);
    const Job split = MakeJob(text, inputs, Delivery::kKeep, {.large_elements = 1024}).value();
    const Job whole = MakeJob(text, inputs).value();
    ASSERT_GT(split.plan->kernel_count(), whole.plan->kernel_count());
    EXPECT_EQ(FirstDifference(RunJob(*device, split).value().at("result"),
                              RunJob(*device, whole).value().at("result")),
              "");
  }
}

TEST(LargeArgmax, FindsByRowsWhatOneLongRowHas) {
  const NamedTensors inputs = {{"a", RandomIntegers({kF16, {2100, 1}}, 1, 400)},
                               {"b", RandomIntegers({kF16, {2000}}, 2, 400)}};
  // The first has ties, and the second a few NaNs.
  for (const std::string value : {"a - b", "sqrt(a - b + 790)", "i32(b - a).T"}) {
    const std::string text =
        "x = " + value +
        "; by_rows = argmax(x); flat = argmax(reshape(x, [-1])); return by_rows, flat";
    const NamedTensors got = RunProgram(*MakeCpuDevice(2), text, inputs).value();
    EXPECT_EQ(FirstDifference(got.at("by_rows"), got.at("flat")), "") << value;
  }
}

}  // namespace
}  // namespace halfpipe::cpu
