// Interleaved weights give the bits of row-major ones, however a program reads them.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/compiler/testing/random_program.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cpu/matmul/strategy.h"
#include "kernels/runtime/run.h"
#include "kernels/runtime/testing/jobs.h"
#include "kernels/simd/matmul/group_kernels.h"
#include "kernels/simd/testing.h"

namespace halfpipe::cpu {
namespace {

using enum DType;

int64_t GroupsOf(const TensorHandle& handle) {
  return handle.storage()->OnHost()->interleaving.groups;
}

void ExpectSameOutputs(Device& device, const Job& plain, const Job& interleaved) {
  const std::vector<Tensor> expected = RunToEnd(device, plain).value();
  const std::vector<Tensor> outputs = RunToEnd(device, interleaved, /*workers=*/2).value();
  for (size_t index = 0; index < expected.size(); ++index) {
    EXPECT_EQ(FirstDifference(outputs[index], expected[index]), "") << "output " << index;
  }
}

Job WithWeight(Job job, const Job::Argument& weight) {
  for (size_t id = 0; id < job.arguments.size(); ++id) {
    if (job.plan->bindings[id].name == "w") job.arguments[id] = weight;
  }
  return job;
}

HP_TEST_ON_EVERY_TARGET(Layouts);

TEST_P(Layouts, EveryNumberOfRowsMultipliesInterleavedGroups) {
  const auto device = MakeCpuDevice(2);
  std::minstd_rand random(1);
  for (int64_t rows = 1; rows <= 21; ++rows) {
    const DType dtype = std::array{kF16, kBf16, kF32}[rows % 3];
    const int64_t lines = 16 + random() % 160;
    const int64_t depth = rows == 2 ? kChainDepth + 3 : 1 + random() % 40;
    SCOPED_TRACE(absl::StrCat(rows, " x ", lines, " x ", depth));
    simd::SetPreferredStreamsForTest(random() % 2 == 0 ? 1 : 16);
    const Tensor w = RandomReals({dtype, {lines, depth}}, 2);
    const NamedTensors inputs = {
        {"x", RandomReals({rows % 2 == 0 ? dtype : kF32, {rows, depth}}, 1)}, {"w", w}};
    const Job plain = MakeJob("y = f32(x @ w.T); z = f32(w @ x.T); return y, z", inputs).value();
    const TensorHandle interleaved = Interleaved(w, depth);
    ASSERT_EQ(GroupsOf(interleaved), lines / 16);
    ExpectSameOutputs(*device, plain, WithWeight(plain, {interleaved}));

    Batch tile{{simd::MatrixOfFloats(nullptr, depth), {}, rows, lines, depth}};
    const HostBytes bytes = interleaved.storage()->OnHost().value();
    const InterleavedMemory memory{bytes.data.get(), bytes.interleaving};
    tile.first.b = {memory.data, dtype, 1, depth, &memory};
    if (rows <= simd::BestGroupKernels(dtype).most_rows) {
      EXPECT_EQ(StrategyForLayouts(tile, "").name(), "streaming interleaved groups");
    }
  }
}

TEST_P(Layouts, BytesAreInterleavedToo) {
  const auto device = MakeCpuDevice(2);
  for (int64_t rows = 1; rows <= 13; ++rows) {
    SCOPED_TRACE(rows);
    simd::SetPreferredStreamsForTest(rows % 3 == 1 ? 1 : 16);
    const int64_t depth = 60 + rows;
    const Tensor w = RandomIntegers({rows % 2 == 0 ? kU8 : kI8, {150, depth}}, 2, /*most=*/128);
    const Job plain =
        MakeJob(
            "y = f32(x @ f16(w).T); z = f32(w) @ x.T; n = concat([w, i32(x)]) + 1; return y, z, n",
            {{"x", RandomReals({kF16, {rows, depth}}, 1)}, {"w", w}})
            .value();
    const TensorHandle interleaved = Interleaved(w, depth);
    ASSERT_EQ(GroupsOf(interleaved), 9);
    ExpectSameOutputs(*device, plain, WithWeight(plain, {interleaved}));
  }
}

TEST_P(Layouts, EveryStrategyReadsThem) {
  const Tensor w = RandomReals({kBf16, {107, 48}}, 2);
  const NamedTensors inputs = {
      {"w", w}, {"x", RandomReals({kBf16, {45, 48}}, 1)}, {"v", RandomReals({kBf16, {3, 107}}, 3)}};
  constexpr const char* kProducts = R"(
      many = f32(x @ w.T)
      few = f32(x[:2, 5:40] @ w[16:, 5:40].T)
      unaligned = f32(x[:2] @ w[3:].T)
      left = f32(w @ x.T)
      other_axis = f32(v @ w)
      both = f32(w[::-2] @ w.T)
      seams = f32(x[:1] @ concat([w, x]).T)
      depth_seams = f32(x[:1] @ concat([w[:, 20:], w[:, :20]], axis=1).T)
      small = f32(reshape(w, [-1, 4, 4]) @ reshape(w, [-1, 4, 4]).mT)
      dots = f32(w[:, None] @ w[:, :, None])
      return many, few, unaligned, left, other_axis, both, seams, depth_seams, small, dots)";
  for (const Strategy* strategy : AllStrategies()) {
    SCOPED_TRACE(strategy->name());
    const auto device = MakeCpuDevice(2, {.strategy = strategy->name()});
    const Job job = MakeJob(kProducts, inputs).value();
    ExpectSameOutputs(*device, job, WithWeight(job, {Interleaved(w, 48, /*most_groups=*/4)}));
  }
}

TEST(Interleaved, AttentionReadsThem) {
  const Tensor w = RandomReals({kF16, {300, 64}}, 1);
  const Job plain = MakeJob(R"(
      one = attention(w[None, 7:8], w[None], w[None, ::-1])
      masked = attention(w[None, :20], w[None, :64], w[None, 64:128], mask=w[100:120])
      return one, masked)",
                            {{"w", w}})
                        .value();
  ExpectSameOutputs(*MakeCpuDevice(2), plain, WithWeight(plain, {Interleaved(w, 64)}));
}

// A row-major matrix is reduced in place, in blocks far larger than a copy has room for.
TEST(Interleaved, ColumnReductionsReadThem) {
  const auto device = MakeCpuDevice(2);
  for (const DType dtype : {kF16, kF32}) {
    const Tensor w = RandomReals({dtype, {1100, 1024}}, 1);
    for (const char* text : {"sum(w, axis=0)", "max(w * w[3, 4] + w[0, :, None].T, axis=0)"}) {
      const Job plain = MakeJob(text, {{"w", w}}).value();
      ExpectSameOutputs(*device, plain, WithWeight(plain, {Interleaved(w, 1024)}));
    }
  }
}

TEST_P(Layouts, ScansSortsAndPoolsReadThem) {
  const auto device = MakeCpuDevice(2);
  constexpr const char* kProgram = R"(
      planes = reshape(w, [1, -1, 8, 12])
      joined = concat([reshape(f32(each), [-1]) for each in [
          cumsum(w), cumsum(w, axis=0), cumsum(w[3:, ::-2], axis=1),
          sort(w, axis=None), sort(w, axis=0), argsort(w[5:], axis=1),
          max_pool(planes, 3, 2, 1), avg_pool(planes[:, 3:, ::-1], 2),
          max_pool(reshape(w, [1, -1, 4, 4]), 2), avg_pool(w[None, None], 3, 1, 1),
          max_pool(transpose(reshape(w, [1, 10, 15, 96]), [0, 3, 1, 2]), 3, 2, 1),
          avg_pool(w.T[None, None], 2)]])
      return joined)";
  for (const DType dtype : {kF16, kF32}) {
    const Tensor w = RandomReals({dtype, {150, 96}}, 1);
    const Job plain = MakeJob(kProgram, {{"w", w}}).value();
    // The second leaves half of the rows as they were, and the third cuts across the program's.
    for (const TensorHandle& handle :
         {Interleaved(w, 96), Interleaved(w, 96, /*most_groups=*/4), Interleaved(w, 50)}) {
      ASSERT_GT(GroupsOf(handle), 0);
      ExpectSameOutputs(*device, plain, WithWeight(plain, {handle}));
    }
  }
}

TEST(Interleaved, RandomProgramsReadThem) {
  const auto device = MakeCpuDevice(2);
  int64_t groups = 0;
  for (int seed = 0; seed < 200 && !HasFailure(); ++seed) {
    const RandomProgram program = MakeRandomProgram(seed, {.max_size = seed % 2 == 0 ? 70 : 12});
    SCOPED_TRACE(program.text);
    const Job plain =
        MakeJob(program.text, program.inputs, seed % 3 == 0 ? Delivery::kStream : Delivery::kKeep)
            .value();
    Job job = plain;
    for (Job::Argument& argument : job.arguments) {
      const Tensor tensor = argument.handle.Host().value();
      const bool can_be_factor = IsFloat(tensor.dtype()) || IsByte(tensor.dtype());
      if (!can_be_factor || tensor.elements() < Interleaving::kRows) continue;
      argument.handle = Interleaved(tensor, seed % 5 < 3 ? tensor.shape().back() : 1 + seed % 7);
      groups += GroupsOf(argument.handle);
    }
    ExpectSameOutputs(*device, plain, job);
  }
  EXPECT_GT(groups, 500);
}

class ResidentWeight : public testing::Test {
 protected:
  // Returns how many groups are interleaved afterwards.
  int64_t Run(const std::string& text) {
    const Job plain = MakeJob(text, {{"w", w_}, {"x", RandomReals({kF16, {2, 128}}, 1)}}).value();
    ExpectSameOutputs(*device_, plain, WithWeight(plain, {resident_, /*resident=*/true}));
    return GroupsOf(resident_);
  }

  const std::unique_ptr<Device> device_ = MakeCpuDevice(2);
  const Tensor w_ = RandomReals({kF16, {333, 128}}, 2);
  const TensorHandle resident_ = Interleaved(w_, 128, /*most_groups=*/0);
};

TEST_F(ResidentWeight, IsInterleavedAtItsSecondProductAndInPlace) {
  const std::byte* address = resident_.storage()->OnHost()->data.get();
  EXPECT_EQ(Run("x @ w.T"), 0);
  EXPECT_EQ(Run("(x + w[5]) @ w.T"), 20);
  EXPECT_EQ(resident_.storage()->OnHost()->data.get(), address);
}

TEST_F(ResidentWeight, StaysAsItIsWhileAnyoneReadsIt) {
  {
    const Tensor reading = resident_.Host().value();
    for (int call = 0; call < 3; ++call) EXPECT_EQ(Run("w @ x.T"), 0);
    EXPECT_EQ(FirstDifference(reading, w_), "");
  }
  EXPECT_EQ(Run("w @ x.T"), 20);
}

TEST_F(ResidentWeight, GoesBackToRowMajorOnlyIfScansLoseMoreThanProductsGain) {
  const char* scan = "sum(w * w, axis=1)";
  for (int round = 0; round < 4; ++round) {
    for (int call = 0; call < 4; ++call) Run("x @ w.T");
    EXPECT_EQ(Run(scan), 20);
    EXPECT_EQ(Run("w[7] + w[300]"), 20);
    EXPECT_EQ(Run("x[:, :1] * ones([2, 333]) @ w"), 20);
  }
  for (int round = 0; round < 5; ++round) {
    Run("x @ w.T");
    Run(scan);
  }
  EXPECT_EQ(Run("x @ w.T"), 0);
}

}  // namespace
}  // namespace halfpipe::cpu
