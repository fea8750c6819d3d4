// Overrides of the choices that lowering makes. Tests and benchmarks use them to run an algorithm
// on shapes that would not pick it. None changes a bit of any result.
#pragma once

#include <optional>
#include <string>

namespace halfpipe::cpu {

struct Tuning {
  // The name of a Strategy to use for every product that it can run.
  std::string strategy;
  // Whether to split each product along K among tiles.
  std::optional<bool> split_depth;
};

}  // namespace halfpipe::cpu
