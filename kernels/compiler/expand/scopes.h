// The variables and functions of the program and of each call in progress.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"
#include "kernels/compiler/functions/value.h"
#include "kernels/compiler/syntax/code.h"

namespace halfpipe::language {

// A function, as one execution of its `def` created it. Functions cannot be stored or returned, so
// a closure never outlives its scope.
struct Closure {
  // For a function of the prelude, which sees none of the program's names.
  static constexpr size_t kNoScope = SIZE_MAX;

  const Code::Function* function = nullptr;
  std::vector<Value> defaults;
  size_t body = 0;   // its first command
  size_t scope = 0;  // the call depth at which it was defined
};

// Python's scoping: a function sees its own names, and then those around its `def` as they are now.
class Scopes {
 public:
  Scopes() : scopes_(1) {}

  // The number of calls in progress.
  size_t depth() const { return scopes_.size() - 1; }
  // How many scopes a lookup may have to search.
  int64_t reach() const { return scopes_.back().reach; }
  void Enter(const Closure& callee);
  void Leave() { scopes_.pop_back(); }
  bool IsRunning(const Code::Function& function) const;

  void Assign(Symbol name, Value value);
  void Define(const Code::Function& function, std::vector<Value> defaults, size_t body);

  struct Lookup {
    const Value* value = nullptr;
    // Set if the name is local to a function that has not assigned it yet. `value` is then null.
    bool unassigned = false;
  };
  Lookup FindVariable(Symbol name) const;
  // Null if the program defines none. Valid until the next Define() or Enter().
  const Closure* FindFunction(Symbol name) const;

 private:
  struct Scope {
    const Code::Function* function = nullptr;  // null for the program's own
    size_t enclosing = Closure::kNoScope;
    int64_t reach = 1;
    absl::flat_hash_map<Symbol, Value> variables;
    absl::flat_hash_map<Symbol, Closure> functions;
  };

  std::vector<Scope> scopes_;
};

}  // namespace halfpipe::language
