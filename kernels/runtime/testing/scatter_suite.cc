// The part of DeviceSuite that scatters.
#include <gmock/gmock.h>

#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/runtime/errors.h"
#include "kernels/runtime/testing/device_suite.h"

namespace halfpipe {
namespace {

using enum DType;

// Half of them name row 1, and half of the others count from the end.
Tensor SkewedIds(int64_t count, int64_t height, DType dtype = kI64) {
  std::minstd_rand random(count + height);
  std::vector<double> ids(count);
  for (double& id : ids) {
    const auto any = static_cast<int64_t>(random() % (2 * height)) - height;
    id = static_cast<double>(random() % 2 == 0 ? 1 % height : any);
  }
  return Tensor::FromValues({dtype, {count}}, ids).value();
}

}  // namespace

TEST_P(DeviceSuite, ScattersRowsOfEveryTypeAndWidth) {
  struct Sizes {
    int64_t height, width, count;
  };
  for (const DType dtype : {kF16, kF32, kI32}) {
    for (const auto [height, width, count] :
         {Sizes{7, 1, 600}, {900, 3, 20}, {5, 17, 700}, {40, 1100, 3}}) {
      ExpectAsInterpreted("a = scatter(t, ids, u); b = scatter_add(t, ids, u); return a, b",
                          {{"t", RandomIntegers({dtype, {height, width}}, 1)},
                           {"ids", SkewedIds(count, height)},
                           {"u", RandomIntegers({dtype, {count, width}}, 2)}});
    }
  }
}

TEST_P(DeviceSuite, ScattersUpdatesOfAnyLayout) {
  for (const int64_t width : {2, 20}) {
    const NamedTensors inputs = {{"t", RandomIntegers({kF32, {6, width}}, 1)},
                                 {"ids", SkewedIds(30, 6, kI32)},
                                 {"u", RandomIntegers({kBf16, {width, 30}}, 2)}};
    for (const char* text : {
             "scatter(t, ids, u.T), scatter(t, ids[::-2], u[:, 0]), scatter(t > 0, ids[:2], False)",
             "scatter_add(t, ids, u.T), scatter_add(t, ids, u[0, :, None]), scatter_add(t, 3, 2)",
             "scatter_add(bf16(t), ids, u.T / 4), scatter(i8(t), u8(abs(ids[:4] % 6)), i8(t[:4])), "
             "t",
             "scatter_add(i64(t), ids, 2**62), scatter(i64(t), ids, ids[:, None]), t",
         }) {
      ExpectAsInterpreted(absl::StrCat("a, b, c = [", text, "]; return a, b, c"), inputs);
    }
  }
}

TEST_P(DeviceSuite, ScattersInterleavedUpdates) {
  const char* text = "a = scatter(t, ids, u); b = scatter_add(t, ids, u); return a, b";
  const NamedTensors inputs = {{"t", RandomIntegers({kF16, {9, 24}}, 1)},
                               {"ids", SkewedIds(40, 9)},
                               {"u", RandomIntegers({kF16, {40, 24}}, 2)}};
  Job job = MakeJob(text, inputs).value();
  for (size_t id = 0; id < job.arguments.size(); ++id) {
    if (job.plan->bindings[id].name == "u") job.arguments[id] = {Interleaved(inputs.at("u"), 24)};
  }
  const NamedTensors outputs = RunJob(device(), job).value();
  const NamedTensors expected = InterpretProgram(text, inputs).value();
  for (const auto& [name, wanted] : expected) {
    EXPECT_EQ(FirstDifference(outputs.at(name), wanted), "") << name;
  }
}

TEST_P(DeviceSuite, ScatteredSumsKeepSpecialValues) {
  for (const int width : {1, 16}) {
    ExpectAsInterpreted(absl::StrCat(R"(
      t = f32([-0.0, -0.0, -0.0, 1, 1, 1, 1, 0, 3e38, 5])[:, None] * ones([)",
                                     width, R"(])
      u = f32([-0.0, -0.0, -0.0, 0, inf, 2, inf, -inf, nan, 1, -inf, 1e-45, 3e-45, 3e38, 7, -7])
      scatter_add(t, i32([0, 0, 1, 1, 3, 3, 4, 4, 5, 5, 6, 7, 7, 8, 2, 2]), u[:, None]))"),
                        {});
  }
}

TEST_P(DeviceSuite, ScatteredSumsGrowWhereTheirTypeWouldNot) {
  for (const int width : {1, 16}) {
    const std::string text =
        absl::StrCat("zero = zeros([1, ", width, "]); ids = arange(1024) * 0\n",
                     "a = scatter_add(f32(zero) + 2**24, ids, 1)[0, 0]\n",
                     "b = scatter_add(f16(zero + 2048), ids, 0.25)[0, 0]; return a, b");
    const NamedTensors sums = RunProgram(device(), text).value();
    EXPECT_EQ(sums.at("a").ValueAt(0), (1 << 24) + 1024);
    EXPECT_EQ(sums.at("b").ValueAt(0), 2048 + 256);
  }
}

TEST_P(DeviceSuite, AScatteredSumDependsOnlyOnItsOwnUpdates) {
  for (const int64_t width : {2, 16}) {
    // Row 1 gets `u` alone, and then between the updates of other rows, in a taller table.
    const NamedTensors sums = RunProgram(device(), R"(
      alone = scatter_add(t[:2], others * 0 + 1, u)[1]
      ids = reshape(concat([others[:, None] * 0 + 1, others[:, None] % 9 + 2], axis=1), [-1])
      among = scatter_add(t, ids, reshape(concat([u, u * 1000], axis=1), [1200, -1]))[1]
      exact = t[1] + sum(u, axis=0)
      return alone, among, exact)",
                                         {{"t", RandomReals({kF32, {2000, width}}, 1)},
                                          {"others", SkewedIds(600, 50)},
                                          {"u", RandomReals({kF32, {600, width}}, 2)}})
                                  .value();
    EXPECT_EQ(FirstDifference(sums.at("among"), sums.at("alone")), "");
    EXPECT_NEAR(sums.at("alone").ValueAt(1), sums.at("exact").ValueAt(1), 1e-4);
  }
}

TEST_P(DeviceSuite, ChecksScatteredIds) {
  for (const char* text : {"scatter(t, ids, 1)", "scatter_add(t, ids, 1)",
                           "scatter_add(t[:, 0], ids, 1)", "scatter_add(i32(t), ids, 1)"}) {
    for (const double id : {5.0, -6.0, 0x1p62}) {
      const NamedTensors inputs = {{"t", RandomIntegers({kF32, {5, 16}}, 1)},
                                   {"ids", Tensor::FromValues({kI64, {3}}, {{4, id, -5}}).value()}};
      EXPECT_EQ(RunProgram(device(), text, inputs).status(),
                IndexOutOfRange(static_cast<int64_t>(id), 5))
          << text;
    }
  }
}

TEST_P(DeviceSuite, GathersFromAChangedTableWithoutCopyingIt) {
  const NamedTensors inputs = {{"t", RandomIntegers({kF16, {6000, 2, 2}}, 1, 100)},
                               {"ids", SkewedIds(12, 6000)},
                               {"u", RandomIntegers({kF16, {12, 2, 2}}, 2)}};
  for (const char* text : {
           "scatter_add(t, ids, u)[concat([ids, ids // 2])]",
           "scatter_add(t, ids, u / 4)[9:0:-2, :, 1] * 3",
           "t = scatter(t, ids[:5], u[:5]); scatter_add(t, ids, t[ids[::-1]])[ids[:, None], 1]",
       }) {
    ExpectAsInterpreted(text, inputs);
    const Job job = MakeJob(text, inputs).value();
    for (const Buffer& buffer : job.plan->buffers) {
      EXPECT_TRUE(buffer.role != Buffer::Role::kComputed || buffer.elements < 1000) << text;
    }
  }
}

}  // namespace halfpipe
