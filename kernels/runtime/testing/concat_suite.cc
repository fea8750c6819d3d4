// The part of DeviceSuite in which a map computes the parts of a concat that it reads.
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/runtime/testing/concat_cases.h"
#include "kernels/runtime/testing/device_suite.h"

namespace halfpipe {

TEST_P(DeviceSuite, ComputesThePartsOfAConcatInTheMapThatReadsIt) {
  const int programs = GetParam().random_programs;
  int single_steps = 0;
  for (int seed = 0; seed < programs && !HasFailure(); ++seed) {
    const ConcatCase each = ConcatCase::OfComputedParts(seed);
    SCOPED_TRACE(absl::StrCat("seed ", seed, "\n", each.Describe()));
    const Job job = each.Loading();
    if (job.plan->kernel_count() == 1 && SeamsIn(*job.plan).empty()) ++single_steps;
    EXPECT_EQ(FirstDifference(RunJob(device(), job).value().at("y"),
                              InterpretProgram(each.text, each.inputs).value().at("y")),
              "");
  }
  EXPECT_GE(single_steps, programs / 8);
}

TEST_P(DeviceSuite, RotatesTheHalvesOfAProductBandByBand) {
  for (const char* half : {"n = 16\n", "n = 512\n"}) {
    ExpectAsInterpreted(
        absl::StrCat(half, "t = reshape(f32(x @ w), [x.shape[0], -1, 2 * n])\n",
                     "r = t * c + concat([-t[..., n:], t[..., :n]], axis=-1) * c[::-1]\n",
                     "y = f32(r @ f32(w[:, :2 * n].T)); return y"),
        {{"x", RandomIntegers({DType::kF16, {150, 4}}, 1)},
         {"w", RandomIntegers({DType::kF16, {4, 1024}}, 2)},
         {"c", RandomIntegers({DType::kF32, {150, 1, 1}}, 3)}});
  }
}

}  // namespace halfpipe
