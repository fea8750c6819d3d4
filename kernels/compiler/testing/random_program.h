// Random whole programs whose results do not depend on how they are run.
#pragma once

#include <cstdint>
#include <string>

#include "kernels/compiler/testing/interpret.h"

namespace halfpipe {

struct RandomProgram {
  std::string text;
  // The text mentions every one of these.
  NamedTensors inputs;
};

struct RandomProgramOptions {
  // The longest axis of an input. Sizes 0 and 1 turn up whatever this is.
  int64_t max_size = 7;
  // The most elements in any value.
  int64_t max_elements = 20'000;
  int max_statements = 10;
};

// The program is valid, gathers only within its tables, and is the same for the same arguments.
// Every device must give the bits of Interpret(), but for the sign of zero and the payload of NaN:
// floats are summed only where they are provably small integers, and all other operations are
// exact in IEEE arithmetic.
RandomProgram MakeRandomProgram(uint64_t seed, const RandomProgramOptions& options = {});

}  // namespace halfpipe
