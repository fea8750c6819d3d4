// A program of many small steps that cannot be fused, at any size.
#pragma once

#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/planner/plan_cache.h"
#include "kernels/compiler/testing/fake_residents.h"
#include "kernels/cuda/testing/programs.h"

namespace halfpipe::cuda {

// Each link is a stage that reads all rows of the one before, so a launch that is out of order, or
// has stale arguments, changes the result.
class ChainProgram {
 public:
  explicit ChainProgram(int links)
      : text_(absl::StrCat("t: i32[7, 8]\nids: i32[N]\nx = t[ids]\nfor i in range(", links, "):\n",
                           "    x = (x * 3 + max(x[::-1], axis=-1, keepdims=True) + i) % 1009\n",
                           "return x")) {}

  static NamedTensors Inputs(int64_t rows, uint64_t seed) {
    return {{"t", RandomIntegers({DType::kI32, {7, 8}}, seed, 500)},
            {"ids", RandomIntegers({DType::kI32, {rows}}, seed, 6)}};
  }

  // The plans of all sizes have one base.
  Job JobOn(const NamedTensors& inputs) {
    return InManyStages(
        MakeJob(plans_.GetOrCompile(text_, TypesOf(inputs), FakeResidents()).value(), inputs,
                Delivery::kStream));
  }

  // An error if the job fails, or if its result is not the interpreter's.
  absl::Status Check(Device& device, const NamedTensors& inputs) {
    HP_ASSIGN_OR_RETURN(const NamedTensors got, RunJob(device, JobOn(inputs)));
    HP_ASSIGN_OR_RETURN(const NamedTensors want, InterpretProgram(text_, inputs));
    const std::string difference = FirstDifference(got.at("x"), want.at("x"));
    return difference.empty() ? absl::OkStatus() : absl::DataLossError(difference);
  }

 private:
  const std::string text_;
  PlanCache plans_{1 << 24};
};

}  // namespace halfpipe::cuda
