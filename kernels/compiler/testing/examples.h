// Tables of programs with what they must give, for the language's own tests.
#pragma once

#include <initializer_list>
#include <string>

#include "absl/strings/string_view.h"

namespace halfpipe {

// Every program may use these tensors.
//
//   inputs     x: f16[2, 3] 1 2 3 4 5 6     v: f16[3] 1 -2 3     ids: i64[2] -1 0
//   resident   gain, gain.scale, net.0.weight, net.1.weight, net.1.bias, relu, pi and v (which the
//              input hides): each an f16[1] that holds its place in this list, from 1
//
// Returns the outputs, as in "f16[2] 1 2" or "a: i64[] 3; b: bool[1] 0", or the error, as in
// "NOT_FOUND: 1:1: ...". An output named `result` goes without its name.
std::string Outcome(absl::string_view program);

struct Example {
  std::string program;
  std::string expected;
};

// Each outcome is exactly as expected.
void ExpectOutcomes(std::initializer_list<Example> examples);
// Each program is INVALID_ARGUMENT, with the expected text somewhere in its message.
void ExpectInvalid(std::initializer_list<Example> examples);
// The same for NOT_FOUND.
void ExpectNotFound(std::initializer_list<Example> examples);

std::string Repeat(absl::string_view text, int count);

}  // namespace halfpipe
