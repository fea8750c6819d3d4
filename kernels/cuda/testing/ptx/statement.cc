#include "kernels/cuda/testing/ptx/statement.h"

#include <algorithm>
#include <string>

#include "kernels/cuda/testing/ptx/lanewise.h"

namespace halfpipe::cuda::ptx {

std::optional<Type> Type::Named(std::string_view name) {
  static const auto* const types = new std::unordered_map<std::string_view, Type>{
      {"b8", {kBits, 8}},       {"b16", {kBits, 16}},          {"b32", {kBits, 32}},
      {"b64", {kBits, 64}},     {"u8", {kUnsigned, 8}},        {"u16", {kUnsigned, 16}},
      {"u32", {kUnsigned, 32}}, {"u64", {kUnsigned, 64}},      {"s8", {kSigned, 8}},
      {"s16", {kSigned, 16}},   {"s32", {kSigned, 32}},        {"s64", {kSigned, 64}},
      {"f16", {kFloat, 16}},    {"f16x2", {kFloat, 16, true}}, {"f32", {kFloat, 32}},
      {"f64", {kFloat, 64}},    {"bf16", {kBfloat, 16}},       {"bf16x2", {kBfloat, 16, true}},
      {"pred", {kPredicate, 1}}};
  const auto found = types->find(name);
  return found == types->end() ? std::nullopt : std::optional(found->second);
}

SlotTable::SlotTable(Program& program)
    : program_(program), written_at_(program.slot_count, kReadOnly) {
  written_at_[kSinkSlot] = 0;
}

int SlotTable::NewRegister() {
  written_at_.push_back(0);
  return program_.slot_count++;
}

int SlotTable::NewConstant() {
  written_at_.push_back(kReadOnly);
  return program_.slot_count++;
}

int SlotTable::Constant(uint64_t bits) {
  const auto [entry, is_new] = constants_.try_emplace(bits);
  if (is_new) {
    entry->second = NewConstant();
    program_.constants.emplace_back(entry->second, bits);
  }
  return entry->second;
}

void SlotTable::NoteRead(int slot) {
  if (written_at_[slot] < 0 || written_at_[slot] == labels_) return;
  written_at_[slot] = kHoldsGarbage;
  program_.maybe_undefined.push_back(slot);
}

void SlotTable::NoteWrite(int slot, bool is_guarded) {
  if (written_at_[slot] == kReadOnly) Fail("a target that is no register");
  if (!is_guarded && written_at_[slot] != kHoldsGarbage) written_at_[slot] = labels_;
}

Statement::Statement(Program& program, SlotTable& slots, Instruction prototype,
                     std::string_view opcode, std::vector<Operand> operands)
    : program_(program),
      slots_(slots),
      prototype_(std::move(prototype)),
      name_(opcode.substr(0, opcode.find('.'))),
      operands_(std::move(operands)) {
  for (size_t dot = name_.size(); dot < opcode.size(); dot += modifiers_.back().size() + 1) {
    const std::string_view rest = opcode.substr(dot + 1);
    modifiers_.push_back(rest.substr(0, rest.find('.')));
  }
}

bool Statement::Take(std::string_view modifier) {
  const auto* found = std::ranges::find(modifiers_, modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

int Statement::TakeAny(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view& modifier : modifiers) {
    if (Take(modifier)) return static_cast<int>(&modifier - modifiers.begin());
  }
  return -1;
}

int Statement::ExpectAny(std::initializer_list<std::string_view> modifiers) {
  const int index = TakeAny(modifiers);
  if (index < 0) Fail("an unknown form, without a modifier such as .", *modifiers.begin());
  return index;
}

void Statement::ExpectAll(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view modifier : modifiers) ExpectAny({modifier});
}

std::string_view Statement::ExpectPrefix(std::string_view prefix) {
  for (const std::string_view modifier : modifiers_) {
    if (modifier.starts_with(prefix) && Take(modifier)) return modifier.substr(prefix.size());
  }
  Fail("an unknown form, without a modifier that starts with .", prefix);
}

std::optional<Type> Statement::PeekType() const {
  for (const std::string_view modifier : modifiers_) {
    if (const std::optional<Type> type = Type::Named(modifier)) return type;
  }
  return std::nullopt;
}

Type Statement::TakeType() {
  for (const std::string_view modifier : modifiers_) {
    if (const std::optional<Type> type = Type::Named(modifier); type && Take(modifier))
      return *type;
  }
  Fail("an unknown type");
}

Space Statement::TakeSpace() {
  if (TakeAny({"global", "const"}) >= 0) return Space::kGlobal;
  if (TakeAny({"shared", "shared::cta"}) >= 0) return Space::kShared;
  if (Take("local")) return Space::kLocal;
  return TakeAny({"param", "param::entry", "param::func"}) >= 0 ? Space::kParameter
                                                                : Space::kGeneric;
}

void Statement::RequireArchitecture(int architecture, bool specific) const {
  const Signature& target = program_.signature;
  if (specific ? target.architecture != architecture || !target.architecture_specific
               : target.architecture < architecture) {
    Fail("an instruction that needs sm_", std::to_string(architecture) + (specific ? "a" : ""));
  }
}

const Operand& Statement::operand(int index) {
  if (index >= operand_count()) Fail("too few operands");
  operands_taken_ |= 1U << index;
  return operands_[index];
}

int Statement::Source(int index) {
  const Operand& source = operand(index);
  if (source.is_address || source.slot == kNoSlot) Fail("an operand that is no single value");
  slots_.NoteRead(source.slot);
  if (!source.is_negated) return source.slot;
  return Compute(Lanewise([](bool value) { return !value; }), {source.slot});
}

int Statement::Target(int index) {
  const Slots targets = Targets(index);
  if (targets.size() != 1) Fail("an operand that is no single register");
  return targets[0];
}

Slots Statement::Sources(int index) {
  const Slots& list = operand(index).list;
  for (const int slot : list) slots_.NoteRead(slot);
  return list.empty() ? Slots{Source(index)} : list;
}

Slots Statement::Targets(int index) {
  const Operand& target = operand(index);
  if (target.is_address || target.is_negated) Fail("a target that is no register");
  Slots targets = target.list.empty() ? Slots{target.slot} : target.list;
  written_.insert(written_.end(), targets.begin(), targets.end());
  return targets;
}

int64_t Statement::Literal(int index) {
  if (!operand(index).is_literal) Fail("an operand that is no literal");
  return operand(index).offset;
}

int Statement::Address(int index) {
  if (!operand(index).is_address) Fail("an operand that is no address");
  slots_.NoteRead(operand(index).slot);
  return operand(index).slot;
}

int Statement::Temporary() {
  if (temporaries_ == kTemporaries) Fail("an instruction of too many parts");
  return kFirstTemporary + temporaries_++;
}

void Statement::NoteSharedAccess(int bytes) {
  program_.shared_granule = std::min(program_.shared_granule, bytes);
}

Instruction& Statement::Emit(Handler handler, Slots slots, Instruction::Kind kind) {
  Instruction& instruction = program_.instructions.emplace_back(prototype_);
  instruction.run = handler;
  instruction.slots = std::move(slots);
  instruction.kind = kind;
  return instruction;
}

int Statement::Compute(Handler handler, Slots sources) {
  sources.insert(sources.begin(), Temporary());
  return Emit(handler, std::move(sources)).slots[0];
}

void Statement::Decode() {
  if (!DecodeData(*this) && !DecodeMemory(*this) && !DecodeConversion(*this) &&
      !DecodeFloat(*this) && !DecodeInteger(*this) && !DecodeCollective(*this) &&
      !DecodeAsync(*this) && !DecodeMatrix(*this)) {
    Fail("an unknown instruction");
  }
  if (!modifiers_.empty()) Fail("an unknown modifier .", modifiers_[0]);
  if (std::popcount(operands_taken_) != operand_count()) Fail("too many operands");
  for (const int slot : written_) slots_.NoteWrite(slot, prototype_.guard != kNoSlot);
}

}  // namespace halfpipe::cuda::ptx
