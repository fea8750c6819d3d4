// What a call does with its results, as far as that changes its plan.
#pragma once

#include <set>
#include <string>

namespace halfpipe {

struct Storing {
  // The outputs that are stored and not sent, and so may have a Plan::Output::prefix.
  std::set<std::string> outputs;
  // The inputs that are resident tensors, and so may be such a prefix.
  std::set<std::string> resident_inputs;

  friend bool operator==(const Storing&, const Storing&) = default;
};

}  // namespace halfpipe
