// Arithmetic on integers, and operations on bits and predicates.
//
// The low bits of a sum, a product or a logical operation depend only on the low bits of its
// operands, so one handler of 64 bits serves every width.
#include <algorithm>
#include <limits>

#include "kernels/cuda/testing/ptx/lanewise.h"

namespace halfpipe::cuda::ptx {
namespace {

using U32 = uint32_t;
using U64 = uint64_t;

template <typename T>
constexpr U32 kBitsIn = 8 * sizeof(T);

U64 LowBits(U32 count) { return count >= 64 ? ~U64{0} : (U64{1} << count) - 1; }

Handler Add() {
  return Lanewise([](U64 a, U64 b) { return a + b; });
}

Handler Multiply(Statement& statement, Type type) {
  const int part = statement.ExpectAny({"lo", "hi", "wide"});
  if (part == 0) return Lanewise([](U64 a, U64 b) { return a * b; });
  return ForInteger(type, [&]<typename T>(T) {
    using Wide = std::conditional_t<std::is_signed_v<T>, __int128_t, __uint128_t>;
    if (part == 2) return Lanewise([](T a, T b) { return ToBits(a) * ToBits(b); });
    return Lanewise([](T a, T b) { return static_cast<U64>(Wide{a} * b >> kBitsIn<T>); });
  });
}

// Division by zero gives a value that the hardware chooses, and does not trap.
template <typename T>
T Divide(T a, T b) {
  if (b == 0) return static_cast<T>(-1);
  return static_cast<T>(std::is_signed_v<T> && b == static_cast<T>(-1) ? -ToBits(a) : a / b);
}

template <typename T>
U64 ExtractField(T value, U32 position, U32 length) {
  position &= 0xff;
  length &= 0xff;
  const T shifted = position < kBitsIn<T> ? value >> position : value >> (kBitsIn<T> - 1) >> 1;
  const U64 field = ToBits(shifted) & LowBits(length);
  const bool extends = std::is_signed_v<T> && length > 0 && length < 64 && field >> (length - 1);
  return extends ? field | ~LowBits(length) : field;
}

U64 InsertField(U64 field, U64 base, U32 position, U32 length) {
  position &= 0xff;
  if (position >= 64) return base;
  const U64 mask = LowBits(length & 0xff) << position;
  return (base & ~mask) | (field << position & mask);
}

U32 Permute(U32 low, U32 high, U32 selectors) {
  const U64 bytes = U64{high} << 32 | low;
  U32 result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const U32 byte = bytes >> 8 * (selectors & 7) & 0xff;
    result |= ((selectors & 8) != 0 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

U32 LookUpLogic(U32 a, U32 b, U32 c, U32 table) {
  U32 result = 0;
  for (int row = 0; row < 8; ++row) {
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

Handler FunnelShift(Statement& statement) {
  const bool left = statement.ExpectAny({"l", "r"}) == 0;
  if (statement.ExpectAny({"wrap", "clamp"}) == 0) {
    return left ? Lanewise([](U32 a, U64 b, U32 n) { return (b << 32 | a) << (n & 31) >> 32; })
                : Lanewise([](U32 a, U64 b, U32 n) { return (b << 32 | a) >> (n & 31); });
  }
  return left
             ? Lanewise([](U32 a, U64 b, U32 n) { return (b << 32 | a) << std::min(n, 32U) >> 32; })
             : Lanewise([](U32 a, U64 b, U32 n) { return (b << 32 | a) >> std::min(n, 32U); });
}

template <typename T>
Handler FindHighestBit(bool as_shift) {
  static constexpr auto kPosition = [](T a) -> int {
    return std::bit_width(ToBits(std::cmp_less(a, 0) ? static_cast<T>(~a) : a)) - 1;
  };
  if (!as_shift) return Lanewise([](T a) { return kPosition(a); });
  return Lanewise([](T a) { return kPosition(a) < 0 ? ~0U : kBitsIn<T> - 1 - kPosition(a); });
}

struct Operation {
  int sources;
  Handler (*choose)(Statement& statement, Type type);
};

// An operation that is the same for every type.
#define HP_ANY_WIDTH(sources, ...) {sources, [](Statement&, Type) { return Lanewise(__VA_ARGS__); }}
// One whose lambda names its type as T.
#define HP_TYPED(sources, ...)                                                     \
  {sources, [](Statement&, Type type) {                                            \
     return ForInteger(type, []<typename T>(T) { return Lanewise(__VA_ARGS__); }); \
   }}

const std::unordered_map<std::string_view, Operation>& Operations() {
  static const auto* const operations = new std::unordered_map<std::string_view, Operation>{
      {"add", {2, [](Statement&, Type) { return Add(); }}},
      {"sub", HP_ANY_WIDTH(2, [](U64 a, U64 b) { return a - b; })},
      {"neg", HP_ANY_WIDTH(1, [](U64 a) { return -a; })},
      {"and", HP_ANY_WIDTH(2, [](U64 a, U64 b) { return a & b; })},
      {"or", HP_ANY_WIDTH(2, [](U64 a, U64 b) { return a | b; })},
      {"xor", HP_ANY_WIDTH(2, [](U64 a, U64 b) { return a ^ b; })},
      {"not", HP_ANY_WIDTH(1, [](U64 a) { return ~a; })},
      {"shl", HP_ANY_WIDTH(2, [](U64 a, U32 n) { return n < 64 ? a << n : 0; })},
      {"bfi", HP_ANY_WIDTH(4, [](U64 a, U64 b, U32 c, U32 d) { return InsertField(a, b, c, d); })},
      {"prmt", HP_ANY_WIDTH(3, [](U32 a, U32 b, U32 c) { return Permute(a, b, c); })},
      {"lop3", HP_ANY_WIDTH(4, [](U32 a, U32 b, U32 c, U32 d) { return LookUpLogic(a, b, c, d); })},
      {"mul", {2, Multiply}},
      {"shf", {3, [](Statement& statement, Type) { return FunnelShift(statement); }}},
      {"div", HP_TYPED(2, [](T a, T b) { return Divide(a, b); })},
      {"rem", HP_TYPED(2, [](T a, T b) { return ToBits(a) - ToBits(Divide(a, b)) * ToBits(b); })},
      {"min", HP_TYPED(2, [](T a, T b) { return a < b ? a : b; })},
      {"max", HP_TYPED(2, [](T a, T b) { return a > b ? a : b; })},
      {"abs", HP_TYPED(1, [](T a) { return std::cmp_less(a, 0) ? -ToBits(a) : ToBits(a); })},
      {"shr",
       HP_TYPED(2,
                [](T a, U32 n) { return n < kBitsIn<T> ? a >> n : a >> (kBitsIn<T> - 1) >> 1; })},
      {"bfe", HP_TYPED(3, [](T a, U32 b, U32 c) { return ExtractField(a, b, c); })},
      {"popc", HP_TYPED(1, [](T a) { return std::popcount<std::make_unsigned_t<T>>(a); })},
      {"clz", HP_TYPED(1, [](T a) { return std::countl_zero<std::make_unsigned_t<T>>(a); })},
      {"brev", HP_TYPED(1,
                        [](T a) {
                          U64 reversed = 0;
                          for (U32 i = 0; i < kBitsIn<T>; ++i)
                            reversed = reversed << 1 | (a >> i & 1);
                          return reversed;
                        })},
      {"bfind", {1, [](Statement& statement, Type type) {
                   const bool as_shift = statement.Take("shiftamt");
                   return ForInteger(type,
                                     [&]<typename T>(T) { return FindHighestBit<T>(as_shift); });
                 }}}};
  return *operations;
}

#undef HP_ANY_WIDTH
#undef HP_TYPED

}  // namespace

bool DecodeInteger(Statement& statement) {
  const auto found = Operations().find(statement.name());
  if (found == Operations().end() && statement.name() != "mad") return false;
  const Type type = statement.TakeType();
  if (type.is_float()) Fail("an unknown type");
  if (found != Operations().end()) {
    EmitLanewise(statement, found->second.choose(statement, type), found->second.sources);
  } else {
    const int product =
        statement.Compute(Multiply(statement, type), {statement.Source(1), statement.Source(2)});
    statement.Emit(Add(), {statement.Target(0), product, statement.Source(3)});
  }
  return true;
}

}  // namespace halfpipe::cuda::ptx
