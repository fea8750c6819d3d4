// Symbolic integers, which let one compile serve many tensor sizes.
//
// A SymInt has a concrete value, its hint, and the compiler runs on that as it would on a plain
// integer. If the value derives from the size of a tensor, a SizeTrace also records how it was
// computed. Each comparison is recorded as a guard, so at any sizes that pass all guards the
// compiler would make the same decisions, and only the numbers in its result would differ.
#pragma once

#include <cstdint>

#include "kernels/compiler/sizes/size_program.h"

namespace halfpipe {

class SizeTrace;

// A variable of a trace, which owns it.
struct SizeSymbol {
  SizeTrace* trace = nullptr;
  int32_t variable = 0;
};

// It must not outlive its trace. Arithmetic must not overflow at the hints; at other sizes an
// overflow fails like a guard.
class SymInt {
 public:
  // A constant. The conversion is implicit, so that formulas read as they do on integers.
  SymInt(int64_t value = 0) : hint_(value) {}  // NOLINT(google-explicit-constructor)
  SymInt(int64_t hint, const SizeSymbol* symbol) : hint_(hint), symbol_(symbol) {}

  // The value in this compile. It adds no guard, so nothing that reaches a plan may depend on it,
  // unless the symbol is recorded with it. It is for error messages, hashes and debug checks.
  int64_t hint() const { return hint_; }
  // Null for a constant.
  const SizeSymbol* symbol() const { return symbol_; }
  // Whether guards so far leave it free to have another value.
  bool can_vary() const;
  // The value, with a guard that it stays so. Any other value then needs a compile of its own.
  int64_t Specialize() const;
  // The value if it cannot vary, and otherwise its placeholder.
  int64_t ValueOrPlaceholder() const;

  // `formula` must give a value at the operands' hints.
  static SymInt Apply(SizeFormula formula, SymInt a, SymInt b = 0, SymInt c = 0, int parameter = 0);

  friend SymInt operator+(SymInt a, SymInt b) {
    return AreConstant(a, b) ? a.hint_ + b.hint_ : Add(a, b);
  }
  friend SymInt operator-(SymInt a, SymInt b) {
    return AreConstant(a, b) ? a.hint_ - b.hint_ : Subtract(a, b);
  }
  friend SymInt operator*(SymInt a, SymInt b) {
    return AreConstant(a, b) ? a.hint_ * b.hint_ : Multiply(a, b);
  }
  // These two truncate, as they do on integers.
  friend SymInt operator/(SymInt a, SymInt b) {
    return AreConstant(a, b) ? a.hint_ / b.hint_ : Divide(a, b);
  }
  friend SymInt operator%(SymInt a, SymInt b) {
    return AreConstant(a, b) ? a.hint_ % b.hint_ : Remainder(a, b);
  }
  friend SymInt operator-(SymInt a) { return 0 - a; }
  SymInt& operator+=(SymInt other) { return *this = *this + other; }
  SymInt& operator-=(SymInt other) { return *this = *this - other; }
  SymInt& operator*=(SymInt other) { return *this = *this * other; }
  SymInt& operator/=(SymInt other) { return *this = *this / other; }

  // There is no <=>, whose guard would have to fix more than any one of these asks.
  friend bool operator==(SymInt a, SymInt b) {
    return AreConstant(a, b) ? a.hint_ == b.hint_ : GuardEqual(a, b);
  }
  friend bool operator<(SymInt a, SymInt b) {
    return AreConstant(a, b) ? a.hint_ < b.hint_ : GuardLess(a, b);
  }
  friend bool operator>(SymInt a, SymInt b) { return b < a; }
  friend bool operator<=(SymInt a, SymInt b) { return !(b < a); }
  friend bool operator>=(SymInt a, SymInt b) { return !(a < b); }

 private:
  static bool AreConstant(SymInt a, SymInt b) {
    return a.symbol_ == nullptr && b.symbol_ == nullptr;
  }
  static SymInt Add(SymInt a, SymInt b);
  static SymInt Subtract(SymInt a, SymInt b);
  static SymInt Multiply(SymInt a, SymInt b);
  static SymInt Divide(SymInt a, SymInt b);
  static SymInt Remainder(SymInt a, SymInt b);
  static bool GuardEqual(SymInt a, SymInt b);
  static bool GuardLess(SymInt a, SymInt b);

  // The simplest form that the guards so far allow: a constant, or the first of equal variables.
  SymInt Canonical() const;
  bool IsConstant(int64_t value) const { return hint_ == value && !can_vary(); }

  int64_t hint_;
  const SizeSymbol* symbol_ = nullptr;
};

// Unlike std::min() and std::max(), these add no guard.
SymInt Min(SymInt a, SymInt b);
SymInt Max(SymInt a, SymInt b);
inline SymInt Abs(SymInt x) { return Max(x, -x); }

}  // namespace halfpipe
