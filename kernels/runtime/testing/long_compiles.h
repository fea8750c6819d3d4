// Programs that each make one part of the compiler take much time or memory.
#pragma once

#include <string>
#include <vector>

#include "kernels/compiler/expand/compile.h"
#include "kernels/compiler/testing/fake_residents.h"

namespace halfpipe {

struct LongCompile {
  std::string name;
  std::string text;
  bool is_valid = true;
};

// Their cost is about linear in `size`, which may be from 100 to 20,000.
std::vector<LongCompile> LongCompiles(int size);

// What all of them are compiled with.
InputTypes LongCompileInputs();
FakeResidents LongCompileResidents(int size);

}  // namespace halfpipe
