#include "kernels/cuda/testing/machine_code.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "kernels/compiler/planner/make_plan.h"
#include "kernels/compiler/testing/fake_residents.h"
#include "kernels/cuda/driver/tuning.h"
#include "kernels/cuda/lowering.h"

namespace halfpipe::cuda {

Compiler& RealCompiler() {
  static Compiler* const compiler = [] {
    Driver driver;
    const absl::Status loaded = LoadNvrtc(driver);
    if (!loaded.ok()) {
      std::fprintf(stderr, "%s\n", loaded.ToString().c_str());
      std::abort();
    }
    return new Compiler(driver, 64 * kMiB);
  }();
  return *compiler;
}

void MachineCodeTest::SetUp() {
  if (std::system("command -v cuobjdump >/dev/null && command -v nvdisasm >/dev/null") != 0) {
    GTEST_SKIP() << "cuobjdump and nvdisasm are not on PATH";
  }
}

std::string MachineCodeTest::DumpSource(const std::string& source) {
  const std::string path = absl::StrCat(::testing::TempDir(), "halfpipe-", getpid(), ".cubin");
  std::ofstream(path) << RealCompiler().Compile(source, GetParam()).value()->image;

  std::string text;
  FILE* pipe = popen(absl::StrCat("cuobjdump -res-usage -sass '", path, "'").c_str(), "r");
  for (int c = std::fgetc(pipe); c != EOF; c = std::fgetc(pipe)) text += static_cast<char>(c);
  EXPECT_EQ(pclose(pipe), 0);
  std::filesystem::remove(path);
  return text;
}

std::string MachineCodeTest::DumpProgram(absl::string_view program, const InputTypes& inputs,
                                         FastPaths fast_paths) {
  const Plan plan = MakePlan(Compile(program, inputs, FakeResidents()).value());
  return DumpSource(*Lower(plan, fast_paths)->stages[0].kernels[0]->sources().at(0));
}

}  // namespace halfpipe::cuda
