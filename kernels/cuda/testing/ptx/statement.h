// One parsed PTX instruction, and the decoders that turn it into Instructions.
#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "kernels/cuda/testing/ptx/program.h"

namespace halfpipe::cuda::ptx {

struct Type {
  enum Kind : uint8_t { kBits, kUnsigned, kSigned, kFloat, kBfloat, kPredicate };

  // Null if `name`, such as "u32", is no type.
  static std::optional<Type> Named(std::string_view name);

  bool is_float() const { return kind == kFloat || kind == kBfloat; }
  int bytes() const { return (bits + 7) / 8 * (is_pair ? 2 : 1); }

  Kind kind = kBits;
  int bits = 0;
  // As in f16x2.
  bool is_pair = false;
};

struct Operand {
  // A register, or the constant that a literal or a variable's address became.
  int slot = kNoSlot;
  // The space of a variable that is named, alone or in an address.
  Space space = Space::kGeneric;
  bool is_negated = false;
  bool is_address = false;
  // What an address adds to `slot`, or the value of a literal.
  int64_t offset = 0;
  bool is_literal = false;
  // The members of {a, b} or a|b, or the coordinates in [map, {a, b}].
  Slots list;
};

// Hands out slots, and finds the registers that may be read before they are written.
class SlotTable {
 public:
  explicit SlotTable(Program& program);

  int NewRegister();
  int Constant(uint64_t bits);
  // A constant whose value is added to the program later.
  int NewConstant();

  void NoteRead(int slot);
  void NoteWrite(int slot, bool is_guarded);
  // Control may arrive here from elsewhere, so earlier writes prove nothing.
  void NoteLabel() { ++labels_; }

 private:
  static constexpr int kReadOnly = -2;
  static constexpr int kHoldsGarbage = -1;

  Program& program_;
  std::unordered_map<uint64_t, int> constants_;
  // For each slot, the value of `labels_` at its latest write, or one of the two marks above.
  std::vector<int> written_at_;
  int labels_ = 1;
};

// A decoder takes the modifiers and operands that it understands. Any that are left are an error.
class Statement {
 public:
  // `prototype` has the line and the guard.
  Statement(Program& program, SlotTable& slots, Instruction prototype, std::string_view opcode,
            std::vector<Operand> operands);

  // The opcode up to its first dot.
  std::string_view name() const { return name_; }
  bool Take(std::string_view modifier);
  // The index of the first of `modifiers` that is present, or -1.
  int TakeAny(std::initializer_list<std::string_view> modifiers);
  int ExpectAny(std::initializer_list<std::string_view> modifiers);
  void ExpectAll(std::initializer_list<std::string_view> modifiers);
  // Takes the first modifier with this prefix, and returns the rest of it.
  std::string_view ExpectPrefix(std::string_view prefix);
  // The first type that is left, or null.
  std::optional<Type> PeekType() const;
  Type TakeType();
  Space TakeSpace();
  void RequireArchitecture(int architecture, bool specific = false) const;

  int operand_count() const { return static_cast<int>(operands_.size()); }
  const Operand& operand(int index);
  int Source(int index);
  int Target(int index);
  // These two accept a list or a single operand.
  Slots Sources(int index);
  Slots Targets(int index);
  int64_t Literal(int index);
  // The slot of an address's base.
  int Address(int index);

  int Constant(uint64_t bits) { return slots_.Constant(bits); }
  // A register that is free until the next statement.
  int Temporary();
  // Declares that the statement may access shared memory in pieces of this size.
  void NoteSharedAccess(int bytes);

  // The reference lasts until the next Emit().
  Instruction& Emit(Handler handler, Slots slots, Instruction::Kind kind = {});
  // Emits an instruction whose target is a temporary, and returns that.
  int Compute(Handler handler, Slots sources);
  // Decodes the statement into the program.
  void Decode();

 private:
  Program& program_;
  SlotTable& slots_;
  const Instruction prototype_;
  std::string_view name_;
  absl::InlinedVector<std::string_view, 8> modifiers_;
  const std::vector<Operand> operands_;
  uint32_t operands_taken_ = 0;
  int temporaries_ = 0;
  Slots written_;
};

// Each returns false, and takes nothing, if the statement is not of its family.
bool DecodeData(Statement& statement);
bool DecodeInteger(Statement& statement);
bool DecodeFloat(Statement& statement);
bool DecodeConversion(Statement& statement);
bool DecodeMemory(Statement& statement);
bool DecodeCollective(Statement& statement);
bool DecodeAsync(Statement& statement);
bool DecodeMatrix(Statement& statement);

}  // namespace halfpipe::cuda::ptx
