// Transposes, column reductions, and rows that are held in registers.
#include <array>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "gmock/gmock.h"
#include "kernels/cuda/lowering.h"
#include "kernels/cuda/testing/kernel_suite.h"
#include "kernels/cuda/testing/programs.h"
#include "kernels/runtime/errors.h"
#include "kernels/runtime/run.h"

namespace halfpipe::cuda {
namespace {

using enum DType;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

std::string SourcesOf(absl::string_view program, const NamedTensors& inputs,
                      FastPaths paths = FastPaths::Of(75)) {
  return absl::StrJoin(Lower(*JobFor(program, inputs).plan, paths)->sources, "");
}

TEST_P(KernelSuite, TransposesGoThroughTiles) {
  // Whole and partial tiles, of each shape, with lines at every alignment.
  for (const Shape& shape : {Shape{128, 64}, {67, 131}, {5, 531}, {531, 9}, {20, 300}}) {
    const NamedTensors inputs = {{"a", RandomIntegers({kF16, shape}, 1, 999)},
                                 {"b", RandomIntegers({kF32, {shape[1], shape[0]}}, 2, 999)}};
    ASSERT_THAT(SourcesOf("a + b.T", inputs), HasSubstr("SharedTile<F32>"));
    EXPECT_THAT(SourcesOf("a + b.T", inputs, {}), Not(HasSubstr("SharedTile")));
    EXPECT_EQ(DifferenceOn(*usual_, "a + b.T", inputs), "");
    EXPECT_EQ(DifferenceOn(*tiny_, "a + b.T", inputs), "");
  }
}

TEST_P(KernelSuite, TilesTakeAnyTypeStrideAndTape) {
  const NamedTensors inputs = {
      {"h", RandomIntegers({kF16, {72, 3, 40}}, 1, 999)},
      {"n", RandomIntegers({kI64, {40, 72}}, 2, 39)},
      {"m", InterpretProgram("arange(40)[:, None] * arange(72) % 7 < 3", {})->at("result")}};
  for (const char* program :
       {"transpose(h[::-1, :, ::-2], [2, 1, 0])", "where(m.T, h[0, 0][n.T], arange(40))",
        // The second tile does not fit in shared memory.
        "n.T - n[::-1].T",
        // The product is stored across its rows.
        "(f32(n) @ f32(n).T + f32(n[:, 0])).T"}) {
    ASSERT_THAT(SourcesOf(program, inputs), HasSubstr("SharedTile")) << program;
    EXPECT_EQ(DifferenceOn(*usual_, program, inputs), "");
  }
}

// The sums round, so any change in the order of their additions shows.
TEST_P(KernelSuite, ColumnsAreSummedInTheOrderOfRows) {
  constexpr absl::string_view kProgram = "s = sum(a, 0); y = a - s; t = sum(y * y, 0); return s, t";
  // With the last two, threads take the most turns.
  for (const Tuning& tuning : {Tuning(), Tuning{.threads_to_fill = 0},
                               Tuning{.segment_length = 120, .threads_to_fill = 0}}) {
    const auto columns = GetParam().open(tuning);
    const auto rows = GetParam().open(
        {.segment_length = tuning.segment_length, .switched_off = {FastPath::kColumnReduction}});
    for (const Shape& shape :
         {Shape{3, 300}, {50, 137}, {110, 70}, {500, 19}, {1100, 2}, {4200, 3}, {4097, 17}}) {
      // Rows that are held in registers ignore a short segment_length.
      if (shape[0] > tuning.segment_length && shape[0] <= kernel::kLongestHeldRow) continue;
      const NamedTensors inputs = {{"a", RandomReals({kF32, shape}, 1)}};
      ASSERT_THAT(SourcesOf(kProgram, inputs), HasSubstr("ColumnTeam"));
      ASSERT_THAT(SourcesOf(kProgram, inputs, {}), Not(HasSubstr("ColumnTeam")));
      const NamedTensors got = RunProgram(*columns, kProgram, inputs).value();
      const NamedTensors wanted = RunProgram(*rows, kProgram, inputs).value();
      for (const auto& [name, want] : wanted) {
        EXPECT_EQ(FirstDifference(got.at(name), want), "") << name << " of " << shape[0];
      }
    }
  }
}

TEST_P(KernelSuite, ColumnReductionsTakeAnyTape) {
  const NamedTensors inputs = {{"x", RandomIntegers({kF16, {2, 530, 11}}, 1)},
                               {"mask", RandomIntegers({kI64, {2, 530}}, 2, 1)}};
  for (const char* program :
       {"sum(x * mask[:, :, None], axis=1)", "sum(x[0][mask], axis=1)",
        "min(i64(x[:, ::2]), [0, 1])",
        "a = x[0]; top = max(a, 0, keepdims=True); a * sum(a - top, 0, keepdims=True)"}) {
    ASSERT_THAT(SourcesOf(program, inputs), HasSubstr("ColumnTeam")) << program;
    EXPECT_EQ(DifferenceOn(*usual_, program, inputs), "");
    EXPECT_EQ(DifferenceOn(*tiny_, program, inputs), "");
  }
}

// Groups past the end of a row, and rows past the last, must report no index and store nothing.
TEST_P(KernelSuite, HeldRowsHaveNoStrayGroups) {
  constexpr absl::string_view kProgram = "y = t[ids * 100 - 99] * w; y - max(y, -1, keepdims=True)";
  for (const int64_t length : {5, 72, kernel::kLongestHeldRow}) {
    const NamedTensors inputs = {
        {"t", RandomIntegers({kF16, {2, length}}, 1)},
        {"w", RandomIntegers({kF32, {length}}, 2)},
        {"ids", Tensor::FromValues({kI64, {3}}, std::array{1.0, 1.0, 1.0}).value()}};
    ASSERT_THAT(SourcesOf(kProgram, inputs), HasSubstr("HeldGroup"));
    EXPECT_EQ(DifferenceOn(*usual_, kProgram, inputs), "");
  }
}

// The threads past the last row reduce no element, so what they get is no valid index.
TEST_P(KernelSuite, RowsPastTheLastReportNoIndex) {
  for (const Shape& shape : {Shape{3, 5}, {3, kernel::kLongestHeldRow + 1}}) {
    const NamedTensors inputs = {{"t", RandomIntegers({kF32, {9}}, 1)},
                                 {"ids", RandomIntegers({kI64, shape}, 2)}};
    for (const char* program :
         {"t[max(ids, -1)]", "t[max(ids, 0)]", "t[ids - min(ids, -1, keepdims=True)]"}) {
      ASSERT_THAT(SourcesOf(program, inputs), ContainsRegex("Finish\\(team\\).*Gather<"))
          << program;
      EXPECT_EQ(DifferenceOn(*usual_, program, inputs), "");
    }
  }
  EXPECT_EQ(
      RunProgram(
          *usual_, "t[max(ids, -1)]",
          {{"t", RandomIntegers({kF32, {2}}, 1)},
           {"ids", Tensor::FromValues({kI64, {2, 2}}, std::array{0.0, 1.0, 5.0, 0.0}).value()}})
          .status(),
      IndexOutOfRange(5, 2));
}

TEST_P(KernelSuite, ExtremesOfRowsKeepNanAndTheSignOfZero) {
  EXPECT_EQ(
      DifferenceOn(
          *usual_,
          "x = f32([[0, 0], [0, 0], [0, 0], [nan, 1], [1, nan]]) * f32(signs)\n"
          "top = 1 / max(x, -1); bottom = 1 / min(x, -1); return top, bottom",
          {{"signs", Tensor::FromValues({kF32, {5, 2}},
                                        std::array<double, 10>{1, -1, -1, 1, -1, -1, 1, 1, 1, 1})
                         .value()}}),
      "");
}

}  // namespace
}  // namespace halfpipe::cuda
