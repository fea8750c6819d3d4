// A translated kernel: one list of instructions, with every call inlined.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "kernels/cuda/testing/ptx/ptx.h"

namespace halfpipe::cuda::ptx {

inline constexpr int kLanes = 32;

// One bit for each lane of a warp.
using Mask = uint32_t;
inline constexpr Mask kAllLanes = ~Mask{0};

template <typename Function>
void ForLanes(Mask lanes, Function function) {
  for (; lanes != 0; lanes &= lanes - 1) function(std::countr_zero(lanes));
}

// Every register has 64 bits in each lane. The bits beyond its declared width mean nothing, so a
// reader must drop them.
using Register = std::array<uint64_t, kLanes>;

// Registers are numbered by slot. Literals, addresses and special registers have slots too.
enum Slot : int { kThreadSlot, kLaneSlot, kBlockSlot, kThreadsSlot, kBlocksSlot, kSinkSlot };
inline constexpr int kFirstTemporary = kSinkSlot + 1;
inline constexpr int kTemporaries = 8;
inline constexpr int kNoSlot = -1;

enum class Space : uint8_t { kGeneric, kGlobal, kShared, kLocal, kParameter };

// The generic address of a space's address 0. The host has no memory at those of the last three.
constexpr uint64_t WindowOf(Space space) {
  return space <= Space::kGlobal ? 0 : uint64_t{static_cast<uint8_t>(space)} << 60;
}

struct Warp;
struct Instruction;

// Executes an instruction for `lanes`. Returns false if it must wait, and is then called again.
using Handler = bool (*)(Warp& warp, const Instruction& instruction, Mask lanes);
using Slots = absl::InlinedVector<int, 6>;

struct Instruction {
  enum class Kind : uint8_t {
    kPlain,
    kBranch,  // to the instruction numbered `offset`
    kExit,
    // Waits for the lanes that the last operand names to reach the instruction.
    kSynchronizing,
    // Waits for the whole warp to reach it.
    kAligned,
  };

  Handler run = nullptr;
  // The handler that `run` wraps, if any.
  Handler inner = nullptr;
  Slots slots;
  int64_t offset = 0;
  int guard = kNoSlot;
  int line = 0;
  // What these three mean is up to the handler.
  int mode = 0;
  int16_t count = 0;
  uint8_t bytes = 0;
  Space space = Space::kGeneric;
  Kind kind = Kind::kPlain;
  bool guard_is_negated = false;
};

struct Program {
  std::string text;
  Signature signature;
  std::vector<Instruction> instructions;

  int slot_count = kFirstTemporary + kTemporaries;
  std::vector<std::pair<int, uint64_t>> constants;
  // The registers that may be read before they are written.
  std::vector<int> maybe_undefined;

  // The variables of each space, in order of address and with gaps between them.
  std::vector<Range> shared;
  std::vector<Range> local;
  uint64_t dynamic_shared_address = 0;
  // Initialized global variables, which are read-only here.
  std::deque<std::vector<std::byte>> tables;
  // Divides the size of every access that may reach shared memory.
  int shared_granule = 16;
};

// Unwinds the translation or the run of a kernel. It never leaves this library.
struct Error {
  std::string message;
};

[[noreturn]] void Fail(std::string_view message, std::string_view detail = "");
// The number and the text of a line, for a message.
std::string DescribeLine(const Program& program, int line);

}  // namespace halfpipe::cuda::ptx
