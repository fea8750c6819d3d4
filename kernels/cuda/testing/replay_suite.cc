// The part of KernelSuite in which plans repeat, and so are replayed as graphs.
#include <array>
#include <thread>
#include <vector>

#include "kernels/compiler/testing/random_program.h"
#include "kernels/cuda/testing/chain_program.h"
#include "kernels/cuda/testing/kernel_suite.h"
#include "kernels/cuda/testing/programs.h"

namespace halfpipe::cuda {
namespace {

TEST_P(KernelSuite, ARepeatedPlanFollowsItsInputsAndSizes) {
  ChainProgram chain(56);
  uint64_t seed = 0;
  for (const int64_t rows : {9, 9, 9, 10, 300, 11, 9}) {
    EXPECT_EQ(chain.Check(*usual_, ChainProgram::Inputs(rows, ++seed)), absl::OkStatus()) << seed;
  }
}

TEST_P(KernelSuite, ABadIndexFailsOnlyItsOwnRepeat) {
  ChainProgram chain(6);
  for (int repeat = 0; repeat < 6; ++repeat) {
    NamedTensors inputs = ChainProgram::Inputs(3, repeat);
    const bool is_bad = repeat == 3;
    if (is_bad) {
      inputs["ids"] = Tensor::FromValues({DType::kI32, {3}}, std::vector{0.0, 7.0, 1.0}).value();
    }
    EXPECT_EQ(chain.Check(*usual_, inputs).code(),
              is_bad ? absl::StatusCode::kOutOfRange : absl::StatusCode::kOk);
  }
}

TEST_P(KernelSuite, JobsOfOnePlanRunSideBySide) {
  ChainProgram chain(20);
  std::array<std::jthread, 3> callers;
  for (int caller = 0; caller < std::ssize(callers); ++caller) {
    callers[caller] = std::jthread([&, caller] {
      for (int repeat = 0; repeat < 5; ++repeat) {
        EXPECT_EQ(chain.Check(*usual_, ChainProgram::Inputs(9 + caller, 10 * caller + repeat)),
                  absl::OkStatus());
      }
    });
  }
}

// Stages of one band and of several take turns, and so do packed buffers and separate ones.
TEST_P(KernelSuite, RandomProgramsAreRightWhenRepeated) {
  const auto device = GetParam().open({.staging_bytes = 1000,
                                       .band_transfer_bytes = 4000,
                                       .band_scratch_bytes = 4000,
                                       .chunk_elements = 600,
                                       .packed_bytes = 1000});
  for (int seed = 0; seed < GetParam().random_programs; ++seed) {
    const RandomProgram program = MakeRandomProgram(seed, {.max_size = 20, .max_elements = 3000});
    const NamedTensors want = InterpretProgram(program.text, program.inputs).value();
    Job job = InManyStages(JobFor(program.text, program.inputs));
    for (int repeat = 0; repeat < 3; ++repeat) {
      job.deliveries.back() = repeat == 1 ? Delivery::kKeep : Delivery::kStream;
      const absl::StatusOr<NamedTensors> got = RunJob(*device, job);
      ASSERT_EQ(got.status(), absl::OkStatus()) << "seed " << seed;
      for (const auto& [name, output] : want) {
        ASSERT_EQ(FirstDifference(got->at(name), output), "") << name << ", seed " << seed;
      }
    }
  }
}

}  // namespace
}  // namespace halfpipe::cuda
