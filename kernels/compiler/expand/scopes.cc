#include "kernels/compiler/expand/scopes.h"

#include <algorithm>
#include <utility>

namespace halfpipe::language {

void Scopes::Enter(const Closure& callee) {
  const int64_t outer_reach = callee.scope == Closure::kNoScope ? 0 : scopes_[callee.scope].reach;
  scopes_.push_back({callee.function, callee.scope, outer_reach + 1});
}

bool Scopes::IsRunning(const Code::Function& function) const {
  return std::ranges::find(scopes_, &function, &Scope::function) != scopes_.end();
}

void Scopes::Assign(Symbol name, Value value) {
  scopes_.back().variables.insert_or_assign(name, std::move(value));
}

void Scopes::Define(const Code::Function& function, std::vector<Value> defaults, size_t body) {
  scopes_.back().functions.insert_or_assign(function.name,
                                            Closure{&function, std::move(defaults), body, depth()});
}

Scopes::Lookup Scopes::FindVariable(Symbol name) const {
  for (const Scope* scope = &scopes_.back();; scope = &scopes_[scope->enclosing]) {
    const auto found = scope->variables.find(name);
    if (found != scope->variables.end()) return {.value = &found->second};
    if (scope->enclosing == Closure::kNoScope) return {};
    if (scope->function->locals.contains(name)) return {.unassigned = true};
  }
}

const Closure* Scopes::FindFunction(Symbol name) const {
  for (const Scope* scope = &scopes_.back();; scope = &scopes_[scope->enclosing]) {
    const auto found = scope->functions.find(name);
    if (found != scope->functions.end()) return &found->second;
    if (scope->enclosing == Closure::kNoScope) return nullptr;
  }
}

}  // namespace halfpipe::language
