// The part of DeviceSuite that gathers from a concat without building it.
#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/runtime/testing/device_suite.h"

namespace halfpipe {
namespace {

constexpr Tactics kGatherByParts{.least_loaded_concat_bytes = 0};

NamedTensors TablesAnd(const std::vector<double>& ids) {
  return {{"a", RandomIntegers({DType::kF16, {40, 6}}, 1, 100)},
          {"b", RandomIntegers({DType::kF16, {9, 6}}, 2, 100)},
          {"n", RandomIntegers({DType::kI32, {40, 6}}, 3, 100)},
          {"ids", Tensor::FromValues({DType::kI32, {std::ssize(ids)}}, ids).value()}};
}

}  // namespace

TEST_P(DeviceSuite, GathersFromThePartsOfAConcat) {
  const NamedTensors inputs = TablesAnd({0, 39, -1, -40, 5});
  for (const char* text : {
           "concat([a, b])[ids + i32([1, 1, 0, -9, 43])]",
           "concat([b[:1], a[::-1], f32(b) / 7, ones([2, 6])])[ids]",
           "concat([n, i64(n[:5]) * 2**40])[ids][:, 1:]",
           "concat([a, a[:, :1] * 3, a[::-1]], axis=1)[ids]",
           "concat([a, b])[:40][ids] + concat([b, a])[9:][ids]",
           "concat([a > 0, b > 0])[ids[:, None]]",
           "take_along_axis(concat([a.T, b.T], axis=1), ids[None])",
       }) {
    SCOPED_TRACE(text);
    const Job job = MakeJob(text, inputs, Delivery::kKeep, kGatherByParts).value();
    EXPECT_EQ(FirstDifference(RunJob(device(), job).value().at("result"),
                              InterpretProgram(text, inputs).value().at("result")),
              "");
  }
}

TEST_P(DeviceSuite, GathersFromAnInterleavedTableAndReturnsIt) {
  const char* text = "rows = a[ids]; return rows, a";
  const NamedTensors inputs = TablesAnd({0, 39, -1, 17, 5});
  const NamedTensors expected = InterpretProgram(text, inputs).value();
  for (const Delivery delivery : {Delivery::kKeep, Delivery::kStream}) {
    Job job = MakeJob(text, inputs, delivery).value();
    for (size_t id = 0; id < job.arguments.size(); ++id) {
      if (job.plan->bindings[id].name != "a") continue;
      job.arguments[id] = {Interleaved(inputs.at("a"), 6), /*resident=*/true};
      ASSERT_EQ(job.arguments[id].handle.storage()->OnHost()->interleaving.groups, 2);
    }
    const NamedTensors outputs = RunJob(device(), job).value();
    for (const auto& [name, wanted] : expected) {
      EXPECT_EQ(FirstDifference(outputs.at(name), wanted), "") << name;
    }
  }
}

TEST_P(DeviceSuite, ChecksAnIndexAgainstTheWholeConcat) {
  for (const double index : {49, -50}) {
    const absl::Status status = RunProgram(device(), "concat([a, b])[ids]", TablesAnd({3, index}),
                                           Delivery::kKeep, kGatherByParts)
                                    .status();
    EXPECT_EQ(status.code(), absl::StatusCode::kOutOfRange);
    EXPECT_THAT(std::string(status.message()),
                testing::AllOf(testing::HasSubstr(absl::StrCat("index ", index)),
                               testing::HasSubstr("49")));
  }
}

}  // namespace halfpipe
