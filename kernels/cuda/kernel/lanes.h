// The instructions of a tape, on the few neighbouring elements that one thread holds.
#pragma once

#include "kernels/cuda/kernel/platform.h"
#include "kernels/ops/key_set.h"

namespace halfpipe::kernel {

template <typename T, int kWidth>
struct Lanes {
  T lane[kWidth];

  // With a width of 1, the value is broadcast to every lane.
  HP_DEVICE T operator[](int i) const { return lane[kWidth == 1 ? 0 : i]; }
};

// A thread's position in the index space: `count` elements along the last axis, from `index` on.
template <int kRank, int kWidth>
struct Spot {
  Word index[kRank];
  int count;

  HP_DEVICE Word Offset(const Word* strides) const {
    Word offset = 0;
    HP_UNROLL
    for (int axis = 0; axis < kRank; ++axis) offset += index[axis] * strides[axis];
    return offset;
  }

  // Sets axes kFirst to kEnd from a row-major position among them.
  template <int kFirst, int kEnd>
  HP_DEVICE void Place(const Word* sizes, unsigned long long position) {
    HP_UNROLL
    for (int axis = kEnd - 1; axis > kFirst; --axis) {
      const unsigned long long rest = position / sizes[axis];
      index[axis] = static_cast<Word>(position - rest * sizes[axis]);
      position = rest;
    }
    if constexpr (kFirst < kEnd) index[kFirst] = static_cast<Word>(position);
  }
};

// Element types: the bits in memory, and the lane that carries them.
struct F32 {
  using Stored = unsigned;
  using Lane = float;
  static HP_DEVICE Lane Widen(Stored bits) { return bodies::FromBits(bits); }
  static HP_DEVICE Stored Narrow(Lane value) { return bodies::BitsOf(value); }
};

template <typename Signed, typename Unsigned>
struct Integral {
  using Stored = Unsigned;
  using Lane = Word;
  static HP_DEVICE Lane Widen(Stored bits) { return static_cast<Signed>(bits); }
  static HP_DEVICE Stored Narrow(Lane value) { return static_cast<Stored>(value); }
};
using U8 = Integral<unsigned char, unsigned char>;
using I8 = Integral<signed char, unsigned char>;
using I32 = Integral<int, unsigned>;
using I64 = Integral<Word, unsigned long long>;

struct F16 {
  using Stored = unsigned short;
  using Lane = float;
  static HP_DEVICE Lane Widen(Stored bits) { return WidenF16(bits); }
  static HP_DEVICE Stored Narrow(Lane value) { return NarrowF16(value); }
};

struct Bf16 {
  using Stored = unsigned short;
  using Lane = float;
  static HP_DEVICE Lane Widen(Stored bits) { return bodies::FromBits(unsigned{bits} << 16); }
  static HP_DEVICE Stored Narrow(Lane value) { return NarrowBf16(value); }
};

struct Bool {
  using Stored = unsigned char;
  using Lane = float;
  static HP_DEVICE Lane Widen(Stored byte) { return byte != 0 ? 1.0F : 0.0F; }
  static HP_DEVICE Stored Narrow(Lane value) { return value != 0 ? 1 : 0; }
};

template <typename Type>
inline constexpr Word kSize = sizeof(typename Type::Stored);

// Elements as they lie in memory, packed into whole registers. The alignment allows vector loads
// and stores of up to 16 bytes. Elements are unpacked only where they are used, so that several
// loads can be in flight.
template <typename Type, int kWidth>
struct alignas(kSize<Type> == 1 ? 8 : 16) Packet {
  using Stored = typename Type::Stored;
  using Register = decltype(Stored{} + 0U);
  static constexpr int kPerRegister = sizeof(Register) / sizeof(Stored);
  static constexpr int kBits = 8 * sizeof(Stored);

  Register registers[(kWidth + kPerRegister - 1) / kPerRegister];

  // Element `i` must still be zero.
  HP_DEVICE void Put(int i, Stored bits) {
    registers[i / kPerRegister] |= Register{bits} << (i % kPerRegister * kBits);
  }
  HP_DEVICE typename Type::Lane operator[](int lane) const {
    const int i = kWidth == 1 ? 0 : lane;
    return Type::Widen(
        static_cast<Stored>(registers[i / kPerRegister] >> (i % kPerRegister * kBits)));
  }
  static HP_DEVICE bool LiesAt(Word address, Word stride, int count) {
    return kWidth == kGroup && stride == 1 && count == kGroup &&
           (address & (alignof(Packet) - 1)) == 0;
  }
};

template <typename Type, int kWidth>
HP_DEVICE Packet<Type, kWidth> Read(Word address, Word stride, int count) {
  using Stored = typename Type::Stored;
  Packet<Type, kWidth> packet = {};
  if (Packet<Type, kWidth>::LiesAt(address, stride, count)) {
    packet = Global<Packet<Type, kWidth>>(address);
  } else if (kWidth == kGroup && stride == 0) {
    const Stored bits = Global<Stored>(address);
    HP_UNROLL
    for (int i = 0; i < kWidth; ++i) packet.Put(i, bits);
  } else {
    HP_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      if (i < count) packet.Put(i, Global<Stored>(address));
      address += stride * kSize<Type>;
    }
  }
  return packet;
}

HP_DEVICE Lanes<float, 1> FloatConstant(const Word* words) {
  return {{bodies::FromBits(static_cast<unsigned>(words[0]))}};
}

HP_DEVICE Lanes<Word, 1> IntegerConstant(const Word* words) { return {{words[0]}}; }

template <int kRank, int kWidth>
HP_DEVICE Lanes<Word, kWidth> Iota(const Word* words, const Spot<kRank, kWidth>& at) {
  const Word first = words[0] + at.Offset(words + 1);
  Lanes<Word, kWidth> result;
  HP_UNROLL
  for (int i = 0; i < kWidth; ++i) result.lane[i] = first + i * words[kRank];
  return result;
}

template <typename Type, int kRank, int kWidth>
HP_DEVICE auto Load(const Word* words, const Spot<kRank, kWidth>& at) {
  return Read<Type, kWidth>(words[0] + at.Offset(words + 1) * kSize<Type>, words[kRank], at.count);
}

// Sets lanes `begin` to `end` from one part of a concat, which has the type numbered `type`.
// Nothing outside those lanes is read.
template <typename Type, typename... Others, int kRank, int kWidth>
HP_DEVICE void LoadPart(Word type, const Word* words, const Spot<kRank, kWidth>& at, int begin,
                        int end, Lanes<typename Type::Lane, kWidth>& result) {
  if constexpr (sizeof...(Others) > 0) {
    if (type > 0) return LoadPart<Others...>(type - 1, words, at, begin, end, result);
  }
  const Word address = words[0] + at.Offset(words + 1) * kSize<Type>;
  const Word stride = words[kRank];
  if (begin == 0 && Packet<Type, kWidth>::LiesAt(address, stride, end)) {
    const auto packet = Global<Packet<Type, kWidth>>(address);
    HP_UNROLL
    for (int i = 0; i < kWidth; ++i) result.lane[i] = packet[i];
    return;
  }
  HP_UNROLL
  for (int i = 0; i < kWidth; ++i) {
    if (i < begin || i >= end) continue;
    result.lane[i] = Type::Widen(Global<typename Type::Stored>(address + i * stride * kSize<Type>));
  }
}

// The template's arguments are the distinct types of the parts. The parts themselves are found by a
// loop, so the code does not grow with their number.
template <typename Type, typename... Others, int kRank, int kWidth>
HP_DEVICE auto LoadParts(const Word* words, const Spot<kRank, kWidth>& at) {
  const Word first = words[0] + at.Offset(words + 1);
  const bool may_cross_seams = words[kRank] != 0;
  Lanes<typename Type::Lane, kWidth> result = {};
  const Word* part = words + 1 + kRank;
  for (int begin = 0; begin < at.count; part += 3 + kRank) {
    const Word to_seam = part[0] - first;
    if (to_seam <= begin) continue;
    const int end = may_cross_seams && to_seam < at.count ? static_cast<int>(to_seam) : at.count;
    LoadPart<Type, Others...>(part[1], part + 2, at, begin, end, result);
    begin = end;
  }
  return result;
}

template <typename Type, int kRank, int kWidth, typename Values>
HP_DEVICE void Store(const Word* words, const Spot<kRank, kWidth>& at, const Values& values) {
  Word address = words[0] + at.Offset(words + 1) * kSize<Type>;
  const Word stride = words[kRank];
  if (Packet<Type, kWidth>::LiesAt(address, stride, at.count)) {
    Packet<Type, kWidth> packet = {};
    HP_UNROLL
    for (int i = 0; i < kWidth; ++i) packet.Put(i, Type::Narrow(values[i]));
    Global<Packet<Type, kWidth>>(address) = packet;
    return;
  }
  HP_UNROLL
  for (int i = 0; i < kWidth; ++i) {
    if (i < at.count) Global<typename Type::Stored>(address) = Type::Narrow(values[i]);
    address += stride * kSize<Type>;
  }
}

// Makes a negative index count from the end. One outside the table gives -1, and is reported to
// the Fault at `report`, unless that is 0.
HP_DEVICE Word CheckIndex(Word report, Word index, Word limit) {
  if (index >= -limit && index < limit) return index < 0 ? index + limit : index;
  if (report == 0) return -1;
  auto& fault = Global<Fault>(report);
  if (Claim(fault.found)) {
    fault.index = index;
    fault.limit = limit;
  }
  return -1;
}

// Reads nothing for an index outside the table.
template <typename Type, int kRank, int kWidth, typename Indices>
HP_DEVICE auto Gather(Word report, const Word* words, const Spot<kRank, kWidth>& at,
                      const Indices& indices) {
  const Word address = words[0] + at.Offset(words + 1) * kSize<Type>;
  const Word stride = words[kRank];
  const Word index_bytes = words[kRank + 1] * kSize<Type>;
  const Word limit = words[kRank + 2];

  // Usually all lanes have the same index, because whole rows are gathered. One vector load then
  // serves them all.
  bool same_index = kWidth == kGroup;
  HP_UNROLL
  for (int i = 1; i < kWidth; ++i) same_index = same_index && indices[i] == indices[0];
  if (same_index) {
    const Word index = CheckIndex(report, indices[0], limit);
    if (index < 0) return Packet<Type, kWidth>{};
    return Read<Type, kWidth>(address + index * index_bytes, stride, at.count);
  }

  Packet<Type, kWidth> result = {};
  HP_UNROLL
  for (int i = 0; i < kWidth; ++i) {
    const Word index = i < at.count ? CheckIndex(report, indices[i], limit) : -1;
    if (index < 0) continue;
    const Word element = address + i * stride * kSize<Type> + index * index_bytes;
    result.Put(i, Global<typename Type::Stored>(element));
  }
  return result;
}

// Whether each key is in a key set.
template <int kRank, int kWidth, typename Keys>
HP_DEVICE Lanes<float, kWidth> Contains(const Word* words, const Spot<kRank, kWidth>& at,
                                        const Keys& keys) {
  const Word size = words[kRank + 2] / 2;
  const auto word = [&](Word index) {
    return I64::Widen(Global<I64::Stored>(words[0] + index * kSize<I64>));
  };
  Lanes<float, kWidth> found = {};
  HP_UNROLL
  for (int i = 0; i < kWidth; ++i) {
    const auto bit = static_cast<Word>(FilterBitOf(keys[i], size));
    if (i >= at.count || (word(bit / 64) >> bit % 64 & 1) == 0) continue;
    Word start = size;
    HP_NO_UNROLL
    for (Word left = size; left > 1; left -= left / 2) {
      if (word(start + left / 2) <= keys[i]) start += left / 2;
    }
    found.lane[i] = word(start) == keys[i] ? 1.0F : 0.0F;
  }
  return found;
}

template <int kWidth, typename Type, typename Operand>
HP_DEVICE Lanes<float, kWidth> Lookup(const Word* words, const Operand& operand) {
  Lanes<float, kWidth> result;
  HP_UNROLL
  for (int i = 0; i < kWidth; ++i) {
    const Word entry = words[0] + Type::Narrow(operand[i]) * kSize<Type>;
    result.lane[i] = Type::Widen(Global<typename Type::Stored>(entry));
  }
  return result;
}

template <int kWidth, auto kBody, typename... Operands>
HP_DEVICE auto Apply(const Operands&... operands) {
  Lanes<decltype(kBody(operands[0]...)), kWidth> result;
  HP_UNROLL
  for (int i = 0; i < kWidth; ++i) result.lane[i] = kBody(operands[i]...);
  return result;
}

template <auto kBody, typename... Scalars>
HP_DEVICE_CALL auto Call(Scalars... scalars) {
  return kBody(scalars...);
}

// Calls the operation instead of inlining it, for long ones. A copy for each lane would only slow
// the compile.
template <int kWidth, auto kBody, typename... Operands>
HP_DEVICE auto ApplyByCall(const Operands&... operands) {
  Lanes<decltype(kBody(operands[0]...)), kWidth> result;
  HP_UNROLL
  for (int i = 0; i < kWidth; ++i) result.lane[i] = Call<kBody>(operands[i]...);
  return result;
}

HP_DEVICE Word ThreadInGrid() { return BlockInGrid() * kBlockThreads + ThreadInBlock(); }
HP_DEVICE Word ThreadCount() { return BlockCount() * kBlockThreads; }

// Visits this thread's groups of a map, in a grid-stride loop.
template <int kRank, int kWidth>
class MapWalk : public Spot<kRank, kWidth> {
 public:
  HP_DEVICE MapWalk(const Header& header, const Word* sizes)
      : sizes_(sizes), item_(ThreadInGrid()), items_(header.items) {}

  HP_DEVICE bool Next() {
    if (item_ >= items_) return false;
    const Word length = sizes_[kRank - 1];
    const unsigned long long groups = (length + kWidth - 1) / kWidth;
    const unsigned long long line = kRank == 1 ? 0 : item_ / groups;
    const Word column = static_cast<Word>(item_ - line * groups) * kWidth;
    this->template Place<0, kRank - 1>(sizes_, line);
    this->index[kRank - 1] = column;
    this->count = length - column < kWidth ? static_cast<int>(length - column) : kWidth;
    item_ += ThreadCount();
    return true;
  }

 private:
  const Word* sizes_;
  Word item_;
  Word items_;
};

}  // namespace halfpipe::kernel
