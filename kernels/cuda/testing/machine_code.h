// The real NVRTC, and the machine code that it makes. Needs no GPU.
#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "gtest/gtest.h"
#include "kernels/compiler/testing/interpret.h"
#include "kernels/cuda/driver/compiler.h"
#include "kernels/cuda/driver/fast_paths.h"

namespace halfpipe::cuda {

Compiler& RealCompiler();

// The parameter is an architecture. Skips its tests unless cuobjdump and nvdisasm are on PATH.
class MachineCodeTest : public ::testing::TestWithParam<int> {
 protected:
  void SetUp() override;

  // What cuobjdump says of a kernel: its resources, and then its instructions.
  static std::string DumpSource(const std::string& source);
  // The same for the kernel that holds a program's first tape.
  static std::string DumpProgram(absl::string_view program, const InputTypes& inputs,
                                 FastPaths fast_paths);
};

}  // namespace halfpipe::cuda
