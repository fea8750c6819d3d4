// Random programs that read concats, for testing that a device can load one part by part.
#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "kernels/runtime/device.h"
#include "kernels/runtime/testing/jobs.h"

namespace halfpipe {

struct ConcatCase {
  struct Options {
    // Small whole numbers, whose sums are the same in any order, instead of reals.
    bool exact = false;
    // Allows axes long enough for several chains of a product, and for several passes over a row.
    bool long_axes = false;
  };

  // Consecutive seeds go through the kinds of step in turn.
  static ConcatCase Random(uint64_t seed, Options options);
  // A map over concats whose parts are elementwise functions of views, mostly of equal width. The
  // inputs are small whole numbers.
  static ConcatCase OfComputedParts(uint64_t seed);

  // One job loads every concat that it can, and the other copies each one first.
  Job Loading() const;
  Job Copying() const;
  // The program and the types of its inputs.
  std::string Describe() const;

  std::string text;
  NamedTensors inputs;
};

// The places where the plan reads a concat part by part, as names from EveryKindOfSeam().
std::set<std::string> SeamsIn(const Plan& plan);
std::set<std::string> EveryKindOfSeam();

}  // namespace halfpipe
