// The machine code of Halfpipe's own product kernels.
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "kernels/cuda/testing/machine_code.h"

namespace halfpipe::cuda {
namespace {

TEST_P(MachineCodeTest, ProductKernelsUseTensorCoresAndSpillNothing) {
  struct Case {
    FastPath path;
    int64_t rows;
    const char* instructions;
  };
  // Where wgmma is serialized, each instruction waits for its result, and no wait leaves one group.
  constexpr const char* kPipelinedWarpgroups = "UTMALDG|HGMMA|gsb0, 0x1";
  const FastPaths paths = FastPaths::Of(GetParam());
  if (!paths.Has(FastPath::kTiledProduct)) GTEST_SKIP() << "this GPU has no such kernel";
  for (const Case& of : {Case{FastPath::kWideWarpgroupProduct, 4096, kPipelinedWarpgroups},
                         Case{FastPath::kWarpgroupProduct, 4096, kPipelinedWarpgroups},
                         Case{FastPath::kLargeTiledProduct, 4096, "LDGSTS|LDSM|HMMA.16816.F32"},
                         Case{FastPath::kTiledProduct, 4096, "LDGSTS|LDSM|HMMA.16816.F32"},
                         Case{FastPath::kFewRowProduct, 16, "LDG.E.128|HMMA.16816.F32"}}) {
    if (!paths.Has(of.path)) continue;
    const InputTypes inputs = {{"x", {DType::kBf16, {of.rows, 1024}}},
                               {"w", {DType::kBf16, {2048, 1024}}},
                               {"b", {DType::kBf16, {2048}}}};
    const std::string dump = DumpProgram("gelu(x @ w.T + b)", inputs, {of.path});
    for (const absl::string_view wanted :
         absl::StrSplit(std::string(of.instructions) + "|STG.E.128|STACK:0 |LOCAL:0 ", '|')) {
      EXPECT_TRUE(absl::StrContains(dump, wanted)) << NameOf(of.path) << " lacks " << wanted;
    }
  }
}

TEST_P(MachineCodeTest, TheFewRowKernelWidensBytesWithoutConversionInstructions) {
  if (!FastPaths::Of(GetParam()).Has(FastPath::kFewRowProduct)) {
    GTEST_SKIP() << "this GPU has no such kernel";
  }
  const InputTypes inputs = {{"x", {DType::kF16, {1, 1024}}}, {"w", {DType::kI8, {2048, 1024}}}};
  const std::string dump = DumpProgram("x @ f16(w).T", inputs, {FastPath::kFewRowProduct});
  for (const char* wanted : {"LDG.E.64", "HMMA.16816.F32", "STACK:0 ", "LOCAL:0 "}) {
    EXPECT_TRUE(absl::StrContains(dump, wanted)) << wanted;
  }
  EXPECT_FALSE(absl::StrContains(dump, "I2F.S"));
}

}  // namespace
}  // namespace halfpipe::cuda
