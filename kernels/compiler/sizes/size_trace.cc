#include "kernels/compiler/sizes/size_trace.h"

#include <algorithm>
#include <utility>

namespace halfpipe {
namespace {

// Replaying this many takes about a quarter of a millisecond.
constexpr size_t kMostVariables = 1 << 16;
constexpr int64_t kNanosecondsPerRecord = 40;

}  // namespace

SymInt SizeTrace::AddArgument(int64_t hint) {
  return {hint, &entries_[Add({.traced = hint, .is_argument = true})].symbol};
}

SizeProgram SizeTrace::TakeProgram() {
  for (SizeProgram::Variable& variable : program_.variables) {
    variable.is_guarded |= gave_up_ && variable.is_argument;
  }
  program_.variables.shrink_to_fit();
  charge_.meter().Hold(HeapBytes(program_.variables));
  return std::move(program_);
}

const SizeSymbol* SizeTrace::Representative(const SizeSymbol* symbol) {
  if (gave_up_) return nullptr;
  int32_t variable = symbol->variable;
  while (entries_[variable].parent != variable) {
    int32_t& parent = entries_[variable].parent;
    variable = parent = entries_[parent].parent;
  }
  return program_.variables[variable].is_guarded ? nullptr : &entries_[variable].symbol;
}

void SizeTrace::Unify(const SizeSymbol* a, const SizeSymbol* b) {
  entries_[std::max(a->variable, b->variable)].parent = std::min(a->variable, b->variable);
}

const SizeSymbol* SizeTrace::Record(SizeFormula formula, const std::array<SymInt, 3>& operands,
                                    int parameter, int64_t hint) {
  charge_.meter().Spend(kNanosecondsPerRecord).IgnoreError();  // the compiler's loops report it
  std::array<int32_t, 3> variables = {};
  std::ranges::transform(operands, variables.begin(), [&](SymInt x) { return VariableFor(x); });
  const auto [found, added] = computations_.try_emplace({formula, variables, parameter});
  if (added) found->second = Add({formula, hint, variables, parameter});
  return &entries_[found->second].symbol;
}

int32_t SizeTrace::VariableFor(SymInt operand) {
  if (operand.symbol() != nullptr) return operand.symbol()->variable;
  const auto [found, added] = constants_.try_emplace(operand.hint());
  if (added) found->second = Add({.traced = operand.hint()});
  return found->second;
}

int32_t SizeTrace::Add(const SizeProgram::Variable& variable) {
  charge_.Add(kGrowingBytes<SizeProgram::Variable> + kBytes<Entry> +
              kGrowingBytes<decltype(computations_)::value_type>);
  const auto index = static_cast<int32_t>(entries_.size());
  entries_.push_back({{this, index}, index});
  program_.variables.push_back(variable);
  gave_up_ = entries_.size() > kMostVariables;
  return index;
}

}  // namespace halfpipe
