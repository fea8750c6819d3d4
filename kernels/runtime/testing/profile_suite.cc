// The part of DeviceSuite that profiles.
#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/compiler/plan/describe.h"
#include "kernels/compiler/plan/traffic.h"
#include "kernels/compiler/testing/random_program.h"
#include "kernels/runtime/job_profile.h"
#include "kernels/runtime/testing/device_suite.h"

namespace halfpipe {
namespace {

// Expects each kernel to take time, and the outputs to be those of an unprofiled job.
std::vector<NonFinite> CountsOfKernels(Device& device, Job job, const NamedTensors& unprofiled) {
  job.profile = std::make_shared<JobProfile>(*job.plan);
  const absl::StatusOr<NamedTensors> outputs = RunJob(device, job);
  EXPECT_EQ(outputs.status(), absl::OkStatus());
  if (!outputs.ok()) return {};
  for (const auto& [name, output] : unprofiled) {
    EXPECT_EQ(FirstDifference(outputs->at(name), output), "") << "in " << name;
  }
  std::vector<NonFinite> counts;
  for (int kernel = 0; kernel < job.plan->kernel_count(); ++kernel) {
    EXPECT_GT(job.profile->Of(kernel).seconds, 0);
    counts.push_back(job.profile->Of(kernel).written);
  }
  return counts;
}

// The counts of each kernel, as in "3/0 0/1" for three NaNs and then an infinity.
void ExpectCounts(Device& device, const std::string& text, const NamedTensors& inputs,
                  const std::string& want) {
  for (const Delivery delivery : {Delivery::kKeep, Delivery::kStream}) {
    const absl::StatusOr<Job> job = MakeJob(text, inputs, delivery);
    ASSERT_EQ(job.status(), absl::OkStatus()) << text;
    const absl::StatusOr<NamedTensors> unprofiled = RunJob(device, *job);
    ASSERT_EQ(unprofiled.status(), absl::OkStatus()) << text;
    std::string got;
    for (const NonFinite& count : CountsOfKernels(device, *job, *unprofiled)) {
      absl::StrAppend(&got, got.empty() ? "" : " ", count.nans, "/", count.infinities);
    }
    EXPECT_EQ(got, want) << text << testing::PrintToString(DescribeKernels(*job->plan));
  }
}

// Ones, except that each row has a NaN first and two infinities last.
NamedTensors SpoiledRows(int64_t rows, int64_t columns) {
  return {{"x", InterpretProgram(absl::StrCat("c = arange(", columns, ") + zeros([", rows,
                                              ", 1])\nf32(where(c == 0, nan, where(c >= ",
                                              columns - 2, ", inf, 1)))"),
                                 {})
                    ->at("result")}};
}

void CountWrites(const StridedElements& written, std::vector<int>& times) {
  for (int64_t index = 0; index < ElementCount(written.shape); ++index) {
    int64_t offset = written.layout.offset;
    int64_t rest = index;
    for (size_t axis = written.shape.size(); axis-- > 0; rest /= written.shape[axis]) {
      offset += rest % written.shape[axis] * written.layout.strides[axis];
    }
    ++times.at(offset);
  }
}

// Each step's rows are taken in two parts, as two bands would.
void ExpectEachElementWrittenOnce(const Plan& plan) {
  std::vector<std::vector<int>> times;
  times.reserve(plan.buffers.size());
  for (const Buffer& buffer : plan.buffers) {
    times.emplace_back(buffer.first_stage >= 0 ? buffer.elements : 0);
  }
  for (const Step& step : plan.own_steps) {
    const int64_t cut = step.row_count() / 3;
    for (const auto& [begin, end] : {std::pair(int64_t{0}, cut), {cut, step.row_count()}}) {
      if (begin == end) continue;
      for (const StridedElements& written : WritesOf(step, begin, end)) {
        CountWrites(written, times[written.buffer]);
      }
    }
  }
  for (const std::vector<int>& buffer : times) {
    EXPECT_EQ(std::ranges::count(buffer, 1), std::ssize(buffer));
  }
}

}  // namespace

TEST_P(DeviceSuite, ProfileCountsEveryFloatType) {
  ExpectCounts(device(), "a, b, c, d = f16(-x), bf16(x), x * 2, i32(x) + 2143289344",
               SpoiledRows(5, 11), "15/30");
  // Only the rounding to f16 overflows.
  ExpectCounts(device(), "f16(x * 1e5)", SpoiledRows(5, 11), "5/50");
}

TEST_P(DeviceSuite, ProfileCountsWhatEachKindOfStepWrites) {
  const NamedTensors inputs = SpoiledRows(6, 10);
  const auto expect = [&](const std::string& text, const std::string& want) {
    ExpectCounts(device(), text, inputs, want);
  };
  expect("sum(x[:, 1:], axis=1)", "0/6");
  expect("m = max(x[:, 1:], axis=1, keepdims=True)\na, b = m, x[:, 1:] - m", "0/6 12/42");
  expect("x[:, 1:] @ x[:, 1:].T", "0/36");
  expect("v, i = topk(x, 2)", "6/6");
  expect("v, i = topk(x[:, 1:] @ x[:, 1:].T, 4)", "0/24");
  expect("sort(x, axis=0)", "6/12");
  expect("scatter(x, i32([2]), x[:1] * nan)", "10/0 15/10");
  expect("conv(x[None, None], x[None, None, :2, 1:3])", "5/10");
  expect("sort(x)", "6/12");
  expect("argsort(x)", "0/0");
  expect("attention(x[None], x[None], x[None])", "60/0");
}

TEST_P(DeviceSuite, ProfileCountsThePartsOfAConcatApart) {
  ExpectCounts(device(), "concat([sum(x, axis=1, keepdims=True), x[:, 5:] * 2], axis=1)",
               SpoiledRows(6, 10), "6/0 0/12");
}

// On a GPU these share one launch.
TEST_P(DeviceSuite, ProfileCountsSiblingProductsApart) {
  const NamedTensors inputs =
      InterpretProgram(
          "x, w = f16(ones([20, 16])), f16(ones([3, 16, 16]) * f32([nan, 1, inf])[:, None, None])",
          {})
          .value();
  ExpectCounts(device(), "a, b, c = x @ w[0], x @ w[1], x @ w[2]", inputs, "320/0 0/0 0/320");
}

TEST_P(DeviceSuite, ProfileCountsTemporariesBandByBand) {
  const int64_t rows = device().description().name == "cpu" ? 20'000 : 300;
  NamedTensors inputs = SpoiledRows(rows, 16);
  inputs["w"] = InterpretProgram("f32(ones([16, 16]))", {})->at("result");
  ExpectCounts(device(), "h = where(isnan(x), 0, x) @ w\nisinf(h @ w)", inputs,
               absl::StrCat("0/", 2 * rows, " 0/", 16 * rows, " 0/0"));
  // One row is cut into several tiles.
  ExpectCounts(device(), "sort(reshape(x, [-1]))", inputs, absl::StrCat(rows, "/", 2 * rows));
}

TEST_P(DeviceSuite, ProfileOfRandomProgramsSeesEachElementOnce) {
  for (int seed = 0; seed < GetParam().random_programs && !HasFailure(); ++seed) {
    const RandomProgram program = MakeRandomProgram(
        seed, {.max_size = 24, .max_elements = 4000, .max_statements = 1 + seed % 5});
    SCOPED_TRACE(program.text);
    const absl::StatusOr<Job> job = MakeJob(program.text, program.inputs);
    ASSERT_EQ(job.status(), absl::OkStatus());
    ExpectEachElementWrittenOnce(*job->plan);
    if (seed % 5 != 4) continue;
    const absl::StatusOr<NamedTensors> unprofiled = RunJob(device(), *job);
    ASSERT_EQ(unprofiled.status(), absl::OkStatus());
    EXPECT_EQ(std::ssize(CountsOfKernels(device(), *job, *unprofiled)), job->plan->kernel_count());
  }
}

}  // namespace halfpipe
