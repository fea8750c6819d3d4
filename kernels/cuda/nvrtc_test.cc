// The real NVRTC on the emitted kernels, and the machine code that it makes. Needs no GPU.
#include <algorithm>
#include <array>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/cuda/codegen/kernel_source.h"
#include "kernels/cuda/driver/compiler.h"
#include "kernels/cuda/driver/tuning.h"
#include "kernels/cuda/steps/matmul/gemm.h"
#include "kernels/cuda/testing/fake_cuda.h"
#include "kernels/cuda/testing/machine_code.h"

namespace halfpipe::cuda {
namespace {

using Kind = Instruction::Kind;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

constexpr std::array kTypes = {DType::kF16, DType::kBf16, DType::kF32,
                               DType::kI32, DType::kI64,  DType::kBool};
constexpr std::array kReductions = {Op::kAdd,    Op::kMaximum,    Op::kMinimum,
                                    Op::kIntAdd, Op::kIntMaximum, Op::kIntMinimum};

// Builds well-typed tapes, with operands chosen at random among recent values.
class TapeBuilder {
 public:
  explicit TapeBuilder(unsigned seed) : random_(seed) {
    Load(DType::kF16);
    Load(DType::kI64);
  }

  int Load(DType dtype) {
    return Add({.kind = Kind::kLoad, .dtype = dtype, .lane = LaneOf(dtype)});
  }
  int Constant(Lane lane) { return Add({.kind = Kind::kConstant, .lane = lane}); }
  int Iota() { return Add({.kind = Kind::kIota, .lane = Lane::kInteger}); }
  int Gather(DType dtype) {
    return Add({.kind = Kind::kGather, .dtype = dtype, .lane = LaneOf(dtype)}, {Lane::kInteger});
  }
  int Lookup(DType dtype) { return Add({.kind = Kind::kLookup, .dtype = dtype}, {Lane::kFloat}); }
  int Reduce(Op op) {
    const Lane lane = InfoOf(op).result_lane();
    return Add({.kind = Kind::kReduce, .op = op, .lane = lane, .per_row = true}, {lane});
  }
  int Apply(const OpInfo& op) {
    std::vector<Lane> lanes(op.arity());
    for (int i = 0; i < op.arity(); ++i) lanes[i] = op.lane(i);
    return Add({.kind = Kind::kApply, .op = op.op, .lane = op.result_lane()}, lanes);
  }
  void Store(int value, DType dtype) {
    tape_.push_back({.kind = Kind::kStore,
                     .dtype = dtype,
                     .lane = tape_[value].lane,
                     .per_row = tape_[value].per_row,
                     .operands = {value, -1, -1}});
  }
  void Store(int value) {
    Store(value, tape_[value].lane == Lane::kFloat ? DType::kF32 : DType::kI64);
  }

  int AddAnything(bool may_reduce) {
    const DType dtype = kTypes[Below(kTypes.size())];
    switch (Below(10)) {
      case 0:
        return Load(dtype);
      case 1:
        return Constant(LaneOf(dtype));
      case 2:
        return IsHalf(dtype) ? Lookup(dtype) : Gather(dtype);
      case 3:
        return may_reduce ? Reduce(kReductions[Below(kReductions.size())]) : Iota();
      default:
        return Apply(kOps[Below(kOps.size())]);
    }
  }

  size_t Below(size_t limit) { return random_() % limit; }
  const Tape& tape() const { return tape_; }

 private:
  int Add(Instruction instruction, const std::vector<Lane>& operand_lanes = {}) {
    for (size_t i = 0; i < operand_lanes.size(); ++i) {
      const std::vector<int>& values = values_[static_cast<int>(operand_lanes[i])];
      instruction.operands[i] = values.rbegin()[Below(std::min<size_t>(values.size(), 3))];
    }
    values_[static_cast<int>(instruction.lane)].push_back(static_cast<int>(tape_.size()));
    tape_.push_back(instruction);
    return static_cast<int>(tape_.size()) - 1;
  }

  std::mt19937 random_;
  Tape tape_;
  std::array<std::vector<int>, 2> values_;
};

class NvrtcTest : public ::testing::TestWithParam<int> {
 protected:
  static void ExpectCompiles(const std::string& source) {
    EXPECT_EQ(RealCompiler().Compile(source, GetParam()).status(), absl::OkStatus()) << source;
  }
};

TEST_P(NvrtcTest, CompilesEveryOperation) {
  TapeBuilder builder(0);
  for (const OpInfo& op : kOps) builder.Store(builder.Apply(op));
  ExpectCompiles(MakeTapeKernel(builder.tape(), 1, 0).source);
}

TEST_P(NvrtcTest, CompilesEveryAccessOfEveryType) {
  TapeBuilder builder(0);
  builder.Store(builder.Iota());
  for (const DType dtype : kTypes) {
    builder.Load(dtype);
    builder.Store(builder.Gather(dtype), dtype);
    if (IsHalf(dtype)) builder.Store(builder.Lookup(dtype), dtype);
  }
  ExpectCompiles(MakeTapeKernel(builder.tape(), 2, 0).source);
}

TEST_P(NvrtcTest, CompilesConcatsOfEveryType) {
  using enum DType;
  for (const std::vector<DType>& types :
       {std::vector{kF16, kBf16, kF32}, std::vector{kI32, kI64}, std::vector{kBool}}) {
    const Lane lane = LaneOf(types[0]);
    const Tape tape = {{.kind = Kind::kLoadParts, .lane = lane, .argument = 0},
                       {.kind = Kind::kStore,
                        .dtype = types[0],
                        .lane = lane,
                        .operands = {0, -1, -1},
                        .argument = 1}};
    const Concat concat = {.types = types, .parts = std::vector<Concat::Part>(32)};
    ExpectCompiles(MakeTapeKernel(tape, 2, 0, {concat}).source);
  }
}

TEST_P(NvrtcTest, CompilesEveryReductionAndTheSort) {
  TapeBuilder builder(0);
  for (const Op op : kReductions) builder.Store(builder.Reduce(op));
  ExpectCompiles(NonFiniteSource());
  ExpectCompiles(MakeTapeKernel(builder.tape(), 2, 1).source);
  ExpectCompiles(SortSource(DType::kF32, DType::kBf16));
  ExpectCompiles(SortSource(DType::kI64, DType::kI64));
}

TEST_P(NvrtcTest, CompilesScatters) {
  using enum DType;
  ExpectCompiles(ScatterSource(kI32, kBool, kBool, /*adds=*/false));
  ExpectCompiles(ScatterSource(kI64, kF32, kBf16, /*adds=*/true));
  ExpectCompiles(ScatterSource(kU8, kI32, kI64, /*adds=*/true));
}

TEST_P(NvrtcTest, CompilesArgumentsOnBothSidesOfTheParameterLimit) {
  for (const int stores : {53, 54}) {
    TapeBuilder builder(0);
    for (int i = 0; i < stores; ++i) builder.Store(builder.Constant(Lane::kFloat));
    const std::string source = MakeTapeKernel(builder.tape(), 7, 0).source;
    EXPECT_THAT(source, HasSubstr(stores == 53 ? "Arguments<500>" : "SpilledArguments"));
    ExpectCompiles(source);
  }
}

TEST_P(NvrtcTest, CompilesRandomTapes) {
  for (unsigned seed = 0; seed < 4; ++seed) {
    TapeBuilder builder(GetParam() * 100 + seed);
    const int rank = 1 + static_cast<int>(builder.Below(4));
    for (int i = 1; i <= 15; ++i) {
      const int value = builder.AddAnything(seed % 2 == 1);
      if (i % 5 == 0) builder.Store(value);
    }
    const int row_rank = 1 + static_cast<int>(builder.Below(rank));
    ExpectCompiles(MakeTapeKernel(builder.tape(), rank, row_rank).source);
  }
}

InputTypes MatricesOf(DType dtype) {
  const TensorType matrix = {dtype, {1024, 1024}};
  return {{"a", matrix},
          {"b", matrix},
          {"c", matrix},
          {"v", {dtype, {1024}}},
          {"ids", {DType::kI64, {64}}}};
}

TEST_P(MachineCodeTest, CommonKernelsMove16BytesAndSpillNothing) {
  for (const auto& [program, dtype] : {std::pair{"silu(a) * b + c", DType::kF16},
                                       {"gelu(a @ b.T + v)", DType::kBf16},
                                       {"gelu(a)", DType::kF16},
                                       {"softmax(a * 0.125)", DType::kBf16},
                                       {"layer_norm(a + b, v, v)", DType::kF16},
                                       {"a[ids] + v", DType::kF32}}) {
    const std::string dump = DumpProgram(program, MatricesOf(dtype), {FastPath::kShortRows});
    for (const char* wanted : {"LDG.E.128", "STG.E.128", "STACK:0 ", "LOCAL:0 "}) {
      EXPECT_TRUE(dump.find(wanted) != std::string::npos) << program << " lacks " << wanted;
    }
  }
}

TEST_P(MachineCodeTest, RankingTilesAndColumnsSpillNothing) {
  for (const auto& [program, wanted] : {std::pair{"v, i = topk(a, 100)", "LDG.E.128"},
                                        {"v, i = topk(a[:, :64], 4)", "LDG.E.128"},
                                        {"argsort(a)", "STS.64"},
                                        {"a + b.T", "STS.128"},
                                        {"softmax(a, axis=0)", "LDG.E.U16"}}) {
    const std::string dump =
        DumpProgram(program, MatricesOf(DType::kF16), FastPaths::Of(GetParam()));
    for (const char* text : {wanted, "STACK:0 ", "LOCAL:0 "}) {
      EXPECT_TRUE(dump.find(text) != std::string::npos) << program << " lacks " << text;
    }
  }
}

TEST_P(MachineCodeTest, ConvolutionsSpillNothing) {
  for (const DType dtype : {DType::kBf16, DType::kF32}) {
    const std::string dump =
        DumpProgram("relu(conv(x, w, padding=1) + x)",
                    {{"x", {dtype, {8, 64, 56, 56}}}, {"w", {dtype, {64, 64, 3, 3}}}},
                    FastPaths::Of(GetParam()));
    const char* multiply = IsHalf(dtype) && GetParam() >= 80 ? "HMMA" : "FFMA";
    for (const char* text : {multiply, "STACK:0 ", "LOCAL:0 "}) {
      EXPECT_TRUE(dump.find(text) != std::string::npos) << TypeName(dtype) << " lacks " << text;
    }
  }
}

TEST_P(MachineCodeTest, ScansAndPoolsSpillNothing) {
  for (const auto& [program, wanted] : {std::pair{"cumsum(a, axis=1)", "STG.E.128"},
                                        {"cumprod(a, axis=0)", "DMUL"},
                                        {"cumsum(ids)", "LDG.E.128"},
                                        {"relu(max_pool(a[None, None], 3, 2, 1))", "LDG.E.U16"}}) {
    const std::string dump =
        DumpProgram(program, MatricesOf(DType::kF16), FastPaths::Of(GetParam()));
    for (const char* text : {wanted, "STACK:0 ", "LOCAL:0 "}) {
      EXPECT_TRUE(dump.find(text) != std::string::npos) << program << " lacks " << text;
    }
  }
}

TEST_P(MachineCodeTest, ContractsOnlyWhatTheProgramDoes) {
  EXPECT_THAT(DumpProgram("a * b + c", MatricesOf(DType::kF32), {}),
              Not(ContainsRegex("FFMA|\\.FTZ")));
  EXPECT_THAT(DumpProgram("fma(a, b, c)", MatricesOf(DType::kF32), {}), HasSubstr("FFMA"));
}

const auto kArchitectures = ::testing::Values(75, 80, 90, 100);
INSTANTIATE_TEST_SUITE_P(Sm, NvrtcTest, kArchitectures, ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Sm, MachineCodeTest, kArchitectures, ::testing::PrintToStringParamName());

TEST(CompilerTest, ReportsTheCompilersLog) {
  const absl::Status status = RealCompiler().Compile("nonsense", 90).status();
  EXPECT_THAT(status.ToString(), HasSubstr("nonsense"));
  EXPECT_FALSE(RealCompiler().HasCompiled("nonsense", 90));
}

TEST(CompilerTest, AGpuThatNvrtcDoesNotKnowGetsPtxForTheNewestBeforeIt) {
  Driver driver;
  ASSERT_EQ(LoadNvrtc(driver), absl::OkStatus());
  int count = 0;
  ASSERT_EQ(driver.nvrtcGetNumSupportedArchs(&count), NVRTC_SUCCESS);
  std::vector<int> known(count);
  ASSERT_EQ(driver.nvrtcGetSupportedArchs(known.data()), NVRTC_SUCCESS);
  const int newest = std::ranges::max(known);

  const std::string source = MakeCopyKernel(DType::kF16, DType::kF32, 2).source;
  const auto image = [&](int gpu) { return RealCompiler().Compile(source, gpu).value()->image; };
  EXPECT_THAT(image(newest), ::testing::StartsWith("\177ELF"));
  EXPECT_THAT(image(newest + 10), HasSubstr(absl::StrCat(".target sm_", newest, "\n")));
  // Not sm_90a, whose PTX no other GPU may run.
  EXPECT_THAT(image(91), HasSubstr(".target sm_90\n"));
}

TEST(DriverTest, TheRealLibrariesHaveEverySymbolOfTheTable) {
  Driver driver;
  EXPECT_EQ(LoadCuda(driver, HP_DRIVER_STUB), absl::OkStatus());
  EXPECT_EQ(LoadCublas(driver), absl::OkStatus());
  EXPECT_THAT(LoadCuda(driver, "libm.so.6").ToString(), HasSubstr("cuInit"));
}

// Descriptors need no GPU, and the library checks each attribute's name and size. The odd error
// shows that the call got past them all.
TEST(DriverTest, TheRealCublasAcceptsTheDescriptorsOfAProduct) {
  const Driver fake = fake::FakeDriver();
  Driver driver = fake;
  ASSERT_EQ(LoadCublas(driver), absl::OkStatus());
  driver.cublasLtCreate = fake.cublasLtCreate;
  driver.cublasLtDestroy = fake.cublasLtDestroy;
  driver.cublasLtMatmulAlgoGetHeuristic = [](auto...) { return CUBLAS_STATUS_LICENSE_ERROR; };
  const auto gpu = Gpu::Open(driver, 0, nullptr, {}).value();

  const Gemm::Matrix matrix = {.dtype = DType::kBf16, .layout = {.leading = 9}, .batch_stride = 81};
  Gemm gemm = {.m = 3, .n = 5, .k = 7, .batches = 2, .a = matrix, .b = matrix, .d = matrix};
  gemm.a.layout.transposed = true;
  const absl::Status status =
      gpu->WithStream([&](Stream& stream) { return LaunchGemm({*gpu, stream}, gemm); });
  EXPECT_THAT(status.ToString(), HasSubstr("CUBLAS_STATUS_LICENSE_ERROR"));
}

}  // namespace
}  // namespace halfpipe::cuda
