// Flash attention with many blocks at once, against the route that f32 values take.
#include "absl/strings/str_cat.h"
#include "bench/gpu/large_suite.h"
#include "kernels/runtime/testing/jobs.h"

namespace halfpipe::cuda {
namespace {

TEST_P(LargeSuite, FlashAttentionMatchesAttentionInF32) {
  struct Call {
    DType dtype;
    int64_t groups, heads, queries, keys, features;
  };
  const auto device = GetParam().open({});
  for (const auto [dtype, groups, heads, queries, keys, features] : {
           Call{DType::kF16, 3, 9, 1, 2049, 64},       // split keys
           Call{DType::kF16, 2, 8, 1, 100'003, 64},    // many splits
           Call{DType::kF16, 2, 4, 1500, 2500, 128},   // split keys, of which causality hides some
           Call{DType::kF16, 13, 26, 300, 9001, 128},  // several sections, and a short one
           Call{DType::kBf16, 2, 6, 70, 333, 256},
       }) {
    const NamedTensors inputs = {{"q", RandomReals({dtype, {heads, queries, features}}, 1)},
                                 {"k", RandomReals({dtype, {groups, keys, features}}, 2)},
                                 {"v", RandomReals({dtype, {groups, keys, features}}, 3)}};
    const auto run = [&](const char* values) {
      const std::string program =
          absl::StrCat("y = f32(attention(q, k, ", values, ", causal=True, scale=1))");
      return RunProgram(*device, program, inputs).value().at("y");
    };
    const Tensor want = run("f32(v)");
    const Tensor got = run("v");
    for (int64_t i = 0; i < want.elements(); ++i) {
      ASSERT_NEAR(got.ValueAt(i), want.ValueAt(i), AttentionTolerance(dtype))
          << keys << " keys, element " << i;
    }
    // The block that merges splits differs from run to run.
    for (int repeat = 0; repeat < 3; ++repeat)
      EXPECT_EQ(FirstDifference(run("v"), got), "") << keys;
  }
}

}  // namespace
}  // namespace halfpipe::cuda
