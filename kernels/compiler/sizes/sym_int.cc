#include "kernels/compiler/sizes/sym_int.h"

#include <algorithm>
#include <array>
#include <limits>
#include <optional>

#include "kernels/base/check.h"
#include "kernels/compiler/sizes/size_trace.h"

namespace halfpipe {
namespace {

using Result = std::optional<int64_t>;

Result SumOf(int64_t a, int64_t b, int64_t /*c*/, int /*parameter*/) {
  return __builtin_add_overflow(a, b, &a) ? Result() : a;
}
Result DifferenceOf(int64_t a, int64_t b, int64_t /*c*/, int /*parameter*/) {
  return __builtin_sub_overflow(a, b, &a) ? Result() : a;
}
Result ProductOf(int64_t a, int64_t b, int64_t /*c*/, int /*parameter*/) {
  return __builtin_mul_overflow(a, b, &a) ? Result() : a;
}
bool CanDivide(int64_t a, int64_t b) {
  return b != 0 && (b != -1 || a != std::numeric_limits<int64_t>::min());
}
Result QuotientOf(int64_t a, int64_t b, int64_t /*c*/, int /*parameter*/) {
  return CanDivide(a, b) ? a / b : Result();
}
Result RemainderOf(int64_t a, int64_t b, int64_t /*c*/, int /*parameter*/) {
  return CanDivide(a, b) ? a % b : Result();
}
Result LesserOf(int64_t a, int64_t b, int64_t /*c*/, int /*parameter*/) { return std::min(a, b); }
Result GreaterOf(int64_t a, int64_t b, int64_t /*c*/, int /*parameter*/) { return std::max(a, b); }
Result AreEqual(int64_t a, int64_t b, int64_t /*c*/, int /*parameter*/) { return a == b; }
Result IsLess(int64_t a, int64_t b, int64_t /*c*/, int /*parameter*/) { return a < b; }

}  // namespace

SymInt SymInt::Canonical() const {
  return symbol_ == nullptr ? *this : SymInt(hint_, symbol_->trace->Representative(symbol_));
}

bool SymInt::can_vary() const { return Canonical().symbol_ != nullptr; }

int64_t SymInt::Specialize() const {
  if (const SizeSymbol* symbol = Canonical().symbol_) symbol->trace->Guard(symbol);
  return hint_;
}

int64_t SymInt::ValueOrPlaceholder() const {
  HP_DCHECK(!IsPlaceholder(hint_));
  const SizeSymbol* symbol = Canonical().symbol_;
  return symbol == nullptr ? hint_ : PlaceholderFor(symbol->variable);
}

SymInt SymInt::Apply(SizeFormula formula, SymInt a, SymInt b, SymInt c, int parameter) {
  const Result hint = formula(a.hint_, b.hint_, c.hint_, parameter);
  if (!hint) HP_UNREACHABLE();
  const std::array operands = {a.Canonical(), b.Canonical(), c.Canonical()};
  for (const SymInt operand : operands) {
    if (operand.symbol_ == nullptr) continue;
    return SymInt(*hint, operand.symbol_->trace->Record(formula, operands, parameter, *hint))
        .Canonical();
  }
  return *hint;
}

SymInt SymInt::Add(SymInt a, SymInt b) {
  if (a.IsConstant(0)) return b;
  return b.IsConstant(0) ? a : Apply(SumOf, a, b);
}

SymInt SymInt::Subtract(SymInt a, SymInt b) {
  if (a.Canonical().symbol_ == b.Canonical().symbol_) return a.hint_ - b.hint_;
  return b.IsConstant(0) ? a : Apply(DifferenceOf, a, b);
}

SymInt SymInt::Multiply(SymInt a, SymInt b) {
  if (a.IsConstant(0) || b.IsConstant(0)) return 0;
  if (a.IsConstant(1)) return b;
  return b.IsConstant(1) ? a : Apply(ProductOf, a, b);
}

// The shortcuts for a dividend of 0 are safe because the compiler tests each divisor that could be
// 0, which leaves a guard.
SymInt SymInt::Divide(SymInt a, SymInt b) {
  return a.IsConstant(0) || b.IsConstant(1) ? a : Apply(QuotientOf, a, b);
}

SymInt SymInt::Remainder(SymInt a, SymInt b) {
  return a.IsConstant(0) || b.IsConstant(1) ? 0 : Apply(RemainderOf, a, b);
}

bool SymInt::GuardEqual(SymInt a, SymInt b) {
  a = a.Canonical();
  b = b.Canonical();
  if (a.symbol_ == b.symbol_) return a.hint_ == b.hint_;
  if (a.hint_ == b.hint_ && (a.symbol_ == nullptr || b.symbol_ == nullptr)) {
    return a.Specialize() == b.Specialize();
  }
  if (Apply(AreEqual, a, b).Specialize() == 0) return false;
  a.symbol_->trace->Unify(a.symbol_, b.symbol_);
  return true;
}

bool SymInt::GuardLess(SymInt a, SymInt b) {
  if (a.Canonical().symbol_ == b.Canonical().symbol_) return a.hint_ < b.hint_;
  return Apply(IsLess, a, b).Specialize() != 0;
}

SymInt Min(SymInt a, SymInt b) { return SymInt::Apply(LesserOf, a, b); }
SymInt Max(SymInt a, SymInt b) { return SymInt::Apply(GreaterOf, a, b); }

}  // namespace halfpipe
