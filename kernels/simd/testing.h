// Runs a test once on each instruction set that both the build and the machine have.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <string>

#include "hwy/targets.h"
#include "kernels/simd/processor.h"

namespace halfpipe::simd {

class OnEveryTarget : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override {
    hwy::SetSupportedTargetsForTest(0);
    SetPreferredStreamsForTest(0);
  }
};

// NOLINTBEGIN(bugprone-macro-parentheses): `Suite` is a name.
#define HP_TEST_ON_EVERY_TARGET(Suite)                                   \
  using Suite = ::halfpipe::simd::OnEveryTarget;                         \
  INSTANTIATE_TEST_SUITE_P(                                              \
      On, Suite, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()), \
      [](const auto& row) { return std::string(hwy::TargetName(row.param)); })
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace halfpipe::simd
