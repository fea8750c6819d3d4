#include "kernels/cuda/tuning_without.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace halfpipe::cuda {
namespace {

TEST(TuningWithoutTest, SwitchesOffJustWhatIsNamed) {
  const Tuning tuning = TuningWithout("selection,timing,flash_attention").value();
  EXPECT_EQ(tuning.switched_off.bits(),
            (FastPaths{FastPath::kSelection, FastPath::kFlashAttention}).bits());
  EXPECT_FALSE(tuning.times_products);
  EXPECT_TRUE(tuning.graphs);
  EXPECT_EQ(TuningWithout("all").value().switched_off.bits(), FastPaths::All().bits());
  EXPECT_FALSE(TuningWithout("graphs").value().graphs);
  EXPECT_THAT(std::string(TuningWithout("graphs,flash").status().message()),
              ::testing::ContainsRegex("'flash' cannot be .* flash_attention"));
}

}  // namespace
}  // namespace halfpipe::cuda
