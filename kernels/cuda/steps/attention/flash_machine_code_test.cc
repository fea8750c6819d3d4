// The machine code of flash attention.
#include <map>
#include <regex>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "kernels/cuda/testing/machine_code.h"

namespace halfpipe::cuda {
namespace {

InputTypes HeadsOf(DType dtype, int64_t queries, int64_t features) {
  const TensorType cache = {dtype, {4, 8, 4096, features}};
  return {{"q", {dtype, {4, queries == 1 ? 32 : 8, queries, features}}},
          {"k", cache},
          {"v", cache},
          {"seen", {DType::kBool, {4, 1, 1, 4096}}}};
}

TEST_P(MachineCodeTest, FlashAttentionSpillsNothing) {
  const FastPaths paths = FastPaths::Of(GetParam());
  if (!paths.Has(FastPath::kFlashAttention)) GTEST_SKIP() << "this GPU has no such kernel";
  for (const auto& [program, inputs] :
       {std::pair{"attention(q, k, v, causal=True)", HeadsOf(DType::kF16, 4096, 128)},
        {"attention(q, k, v, causal=True)", HeadsOf(DType::kBf16, 4096, 128)},
        {"attention(q, k, v)", HeadsOf(DType::kF16, 1, 64)},
        {"attention(q, k, v, mask=seen)", HeadsOf(DType::kF16, 4096, 64)}}) {
    const std::string dump = DumpProgram(program, inputs, paths);
    for (const char* wanted : {"HMMA.16816.F32", "LDGSTS", "STG.E.128", "STACK:0 ", "LOCAL:0 "}) {
      EXPECT_TRUE(absl::StrContains(dump, wanted)) << program << " lacks " << wanted;
    }
  }
}

// The opcodes of the basic blocks that have products. Masking and rescaling are in other blocks,
// which most keys skip.
std::multiset<std::string> OpcodesBesideProducts(const std::string& dump) {
  const std::regex instruction(R"(/\*([0-9a-f]{4})\*/ +(?:@\S+ )?(\w+)([^;]*);)");
  std::map<int, std::string> opcodes;
  std::set<int> block_starts;
  for (std::sregex_iterator match(dump.begin(), dump.end(), instruction), end; match != end;
       ++match) {
    const int address = std::stoi(match->str(1), nullptr, 16);
    opcodes[address] = match->str(2);
    if (opcodes[address] != "BRA") continue;
    const std::string operands = match->str(3);
    block_starts.insert(
        {address + 16, std::stoi(operands.substr(operands.rfind("0x")), nullptr, 16)});
  }
  std::multiset<std::string> all;
  std::multiset<std::string> block;
  for (const auto& [address, opcode] : opcodes) {
    if (block_starts.contains(address)) {
      if (block.contains("HMMA")) all.merge(block);
      block.clear();
    }
    block.insert(opcode);
  }
  return all;
}

TEST_P(MachineCodeTest, FlashAttentionSpendsFewInstructionsOnAScore) {
  const FastPaths paths = FastPaths::Of(GetParam());
  if (!paths.Has(FastPath::kFlashAttention)) GTEST_SKIP() << "this GPU has no such kernel";
  const std::multiset<std::string> opcodes = OpcodesBesideProducts(
      DumpProgram("attention(q, k, v, causal=True)", HeadsOf(DType::kF16, 4096, 128), paths));
  // Each takes a maximum, a multiply-add, an exponential and half a conversion.
  const size_t scores = opcodes.count("MUFU");
  const size_t others = opcodes.size() - opcodes.count("HMMA") - opcodes.count("LDSM");
  EXPECT_GE(opcodes.count("HMMA"), 4 * scores);
  EXPECT_GE(opcodes.count("HMMA"), 3 * opcodes.count("LDSM"));
  EXPECT_LT(others, 5 * scores);
}

}  // namespace
}  // namespace halfpipe::cuda
