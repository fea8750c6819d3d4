// The translator on code that is not ours. Triton's products are known to work on real GPUs, so a
// layout that both our kernels and the translator misread would show here.
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/cuda/testing/ptx/host_kernel.h"

namespace halfpipe::cuda::ptx {
namespace {

namespace fs = std::filesystem;

// Two tiles, and a depth that goes round the pipeline and ends within a step.
constexpr int kM = 128;
constexpr int kN = 256;
constexpr int kK = 272;

// Runs the product that a line of products.txt describes, and returns its PTX.
std::string CheckProduct(const fs::path& folder, const std::string& line) {
  SCOPED_TRACE(line);
  std::istringstream fields(line);
  std::string file;
  bool is_bf16 = false;
  bool a_transposed = false;
  bool b_transposed = false;
  bool uses_tma = false;
  Launch grid = {.blocks = 2};
  fields >> file >> is_bf16 >> a_transposed >> b_transposed >> uses_tma >> grid.threads >>
      grid.dynamic_shared_bytes;

  ExactProduct product(kM, kN, kK, is_bf16, a_transposed, b_transposed);
  HostLaunch launch;
  for (const auto& [matrix, columns] :
       {std::pair{&product.a, a_transposed ? kM : kK}, {&product.b, b_transposed ? kK : kN}}) {
    if (!uses_tma) {
      launch.Pointer(*matrix);
      continue;
    }
    int swizzle = 0;
    std::array<cuuint32_t, 2> box = {};
    fields >> swizzle >> box[0] >> box[1];
    // Triton passes the sizes and the strides again after the map.
    launch.MatrixMap(*matrix, columns, box, swizzle)
        .Value(static_cast<int>(matrix->size() / columns))
        .Value(columns)
        .Value(int64_t{columns})
        .Value(int64_t{1});
  }
  std::vector<float> result(product.c.size());
  launch.Pointer(result).Value(kM).Value(kN).Value(kK);

  std::string text = (std::stringstream() << std::ifstream(folder / file).rdbuf()).str();
  EXPECT_EQ(launch.Run(text, grid), absl::OkStatus());
  EXPECT_TRUE(result == product.c);
  // Triton swizzles its operands so that they have no bank conflicts.
  EXPECT_EQ(launch.conflicts().ldmatrix + launch.conflicts().cp_async, 0);
  return text;
}

TEST(TritonTest, ItsProductsAreRight) {
  if (std::system("python3 -c 'import triton' 2>/dev/null") != 0) {
    GTEST_SKIP() << "Triton is not installed";
  }
  const fs::path folder = absl::StrCat(::testing::TempDir(), "halfpipe-triton-", getpid());
  fs::create_directories(folder);
  const std::string command =
      absl::StrCat("python3 -W ignore '" HP_TRITON_SCRIPT "' '", folder.string(), "'");
  ASSERT_EQ(std::system(command.c_str()), 0);

  std::string all;
  std::ifstream listing(folder / "products.txt");
  for (std::string line; std::getline(listing, line);) all += CheckProduct(folder, line);
  fs::remove_all(folder);

  // A later Triton might choose other instructions, and so leave these unchecked.
  for (const char* instruction :
       {"cp.async.cg", "x4.shared.b16", "x4.trans.shared.b16", "m16n8k16.row.col.f32.f16",
        "m16n8k16.row.col.f32.bf16", "k16.f32.f16.f16", "k16.f32.bf16.bf16", "1, 1, 0, 0;",
        "1, 1, 1, 1;", "cp.async.bulk.tensor.2d", "mbarrier.try_wait.parity"}) {
    EXPECT_NE(all.find(instruction), std::string::npos) << instruction;
  }
}

}  // namespace
}  // namespace halfpipe::cuda::ptx
