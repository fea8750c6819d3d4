// Records a compile's arithmetic on SymInts as a SizeProgram.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "kernels/compiler/compile_meter.h"
#include "kernels/compiler/sizes/size_program.h"
#include "kernels/compiler/sizes/sym_int.h"

namespace halfpipe {

// Equal computations share one variable, so the layers of a model add little after the first. A
// trace that still grows too long gives up: it guards every argument, and records no more.
class SizeTrace {
 public:
  explicit SizeTrace(CompileMeter& meter) : charge_(meter) {}
  SizeTrace(const SizeTrace&) = delete;
  SizeTrace& operator=(const SizeTrace&) = delete;

  // The next argument of the program.
  SymInt AddArgument(int64_t hint);
  // Ends the trace. The program's memory stays charged to the meter.
  SizeProgram TakeProgram();

 private:
  friend class SymInt;

  struct Entry {
    SizeSymbol symbol;
    int32_t parent = 0;  // in a union-find forest of the variables that guards keep equal
  };
  using Computation = std::tuple<SizeFormula, std::array<int32_t, 3>, int>;

  // The first variable that is known to equal this one, or null if its value is guarded.
  const SizeSymbol* Representative(const SizeSymbol* symbol);
  // The next three take representatives.
  void Guard(const SizeSymbol* symbol) { program_.variables[symbol->variable].is_guarded = true; }
  void Unify(const SizeSymbol* a, const SizeSymbol* b);
  const SizeSymbol* Record(SizeFormula formula, const std::array<SymInt, 3>& operands,
                           int parameter, int64_t hint);

  int32_t Add(const SizeProgram::Variable& variable);
  int32_t VariableFor(SymInt operand);

  MemoryCharge charge_;
  SizeProgram program_;
  bool gave_up_ = false;
  std::deque<Entry> entries_;  // by variable
  absl::flat_hash_map<int64_t, int32_t> constants_;
  absl::flat_hash_map<Computation, int32_t> computations_;
};

}  // namespace halfpipe
