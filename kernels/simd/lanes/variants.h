// Which combinations of an operation and forms get a kernel of their own. Each saves a separate
// pass to convert or broadcast an operand, but adds compile time for every SIMD target.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <initializer_list>

#include "kernels/ops/op.h"
#include "kernels/simd/lanes/lane_kernels.h"

namespace halfpipe::simd {

struct Variant {
  Op op = Op::kAdd;
  Form out = Form::kLanes;
  std::array<Form, 3> operands = {};

  constexpr int Count(Form form) const {
    return static_cast<int>(std::count(operands.begin(), operands.end(), form)) +
           (out == form ? 1 : 0);
  }

  friend constexpr auto operator<=>(const Variant&, const Variant&) = default;
};

constexpr bool IsIntegerOp(Op op) { return InfoOf(op).involves('i'); }

constexpr bool IsAnyOf(Op op, std::initializer_list<Op> ops) {
  return std::find(ops.begin(), ops.end(), op) != ops.end();
}

// Broadcasting the only array would leave no loop, and a uniform condition is rare.
constexpr bool HasUsefulScalars(const Variant& variant) {
  return variant.out != Form::kScalar &&
         variant.Count(Form::kScalar) < InfoOf(variant.op).arity() &&
         (variant.operands[0] != Form::kScalar ||
          !IsAnyOf(variant.op, {Op::kWhere, Op::kIntWhere}));
}

constexpr bool HasFloatKernel(const Variant& variant) {
  using enum Op;
  const Op op = variant.op;
  const int f16 = variant.Count(Form::kF16);
  const int bf16 = variant.Count(Form::kBf16);
  if (f16 + bf16 == 0) return true;
  if (f16 > 0 && bf16 > 0) return false;
  if (IsAnyOf(op, {kAdd, kSubtract, kMultiply, kDivide, kMaximum, kMinimum})) return true;
  if (IsAnyOf(op, {kNegate, kAbs, kRelu})) return true;
  // These get one 16-bit side only: with 16 bits in and out, a table lookup replaces them.
  return f16 + bf16 == 1 && IsAnyOf(op, {kExp, kTanh, kSigmoid, kSilu, kGelu, kGeluTanh});
}

// Logic has a kernel on bytes. An integer operation has one on i64 lanes, and one in which every
// array of integers is i32.
constexpr bool HasIntegerKernel(const Variant& variant) {
  const OpInfo& info = InfoOf(variant.op);
  if (IsLogicOp(info.op)) return variant.Count(Form::kBool) == info.arity() + 1;
  if (variant.Count(Form::kBool) > 0) return false;
  if (variant.Count(Form::kI32) == 0) return true;
  for (int position = 0; position <= info.arity(); ++position) {
    const Form form = position < info.arity() ? variant.operands[position] : variant.out;
    const Form narrow = info.lane(position) == Lane::kInteger ? Form::kI32 : Form::kLanes;
    if (form != narrow && form != Form::kScalar) return false;
  }
  return true;
}

// Visits the variants of the float or the integer family in ascending order.
template <typename Visit>
constexpr void ForEachVariant(bool integer, Visit visit) {
  const std::array choices = {Form::kLanes, Form::kScalar, integer ? Form::kI32 : Form::kF16,
                              integer ? Form::kBool : Form::kBf16};
  for (const OpInfo& info : kOps) {
    if (IsIntegerOp(info.op) != integer && !IsLogicOp(info.op)) continue;
    // Two bits for each form, the result's first.
    const int unused_bits = 2 * (3 - info.arity());
    for (int forms = 0; forms < 256; forms += 1 << unused_bits) {
      const auto form = [&](int shift) { return choices[(forms >> shift) & 3]; };
      const Variant variant = {info.op, form(6), {form(4), form(2), form(0)}};
      if (!HasUsefulScalars(variant)) continue;
      if (integer ? HasIntegerKernel(variant) : HasFloatKernel(variant)) visit(variant);
    }
  }
}

template <bool kInteger>
constexpr auto ListVariants() {
  constexpr size_t kCount = [] {
    size_t count = 0;
    ForEachVariant(kInteger, [&count](const Variant&) { ++count; });
    return count;
  }();
  std::array<Variant, kCount> variants;
  size_t next = 0;
  ForEachVariant(kInteger, [&](const Variant& variant) { variants[next++] = variant; });
  return variants;
}

template <bool kInteger>
inline constexpr auto kVariants = ListVariants<kInteger>();

// The kernel at the same position in `kernels` as `wanted` has in `variants`, or null.
template <size_t kCount>
LaneKernel FindVariant(const Variant& wanted, const std::array<Variant, kCount>& variants,
                       const LaneKernel* kernels) {
  const auto found = std::lower_bound(variants.begin(), variants.end(), wanted);
  return found != variants.end() && *found == wanted ? kernels[found - variants.begin()] : nullptr;
}

}  // namespace halfpipe::simd
