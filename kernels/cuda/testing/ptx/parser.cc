// Translate(): the directives, scopes, labels and calls of a PTX module.
#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/testing/ptx/statement.h"
#include "kernels/cuda/testing/ptx/tokens.h"

namespace halfpipe::cuda::ptx {
namespace {

// GPUs keep the first KiB of shared memory for themselves.
constexpr uint64_t kFirstSharedAddress = 1024;
// An access that overruns a variable lands in the gap after it. The shared one keeps the banks.
constexpr uint64_t kSharedGap = 128;
constexpr uint64_t kLocalGap = 16;
constexpr int kMaxCallDepth = 16;

uint64_t RoundUp(uint64_t value, uint64_t step) { return (value + step - 1) / step * step; }

struct Variable {
  std::string_view name;
  uint64_t alignment = 0;
  int element_bytes = 0;
  // Zero for an array with no size.
  uint64_t bytes = 0;
};

struct Scope {
  std::unordered_map<std::string_view, Operand> names;
  // `.reg %r<9>` declares a family, whose members get their slots at their first use.
  std::unordered_map<std::string_view, std::vector<int>> families;
  std::unordered_map<std::string_view, size_t> labels;
  // Branches, by instruction number, whose labels have not been found yet.
  std::vector<std::pair<size_t, std::string_view>> branches;
};

struct Function {
  // The result comes first.
  std::vector<Variable> parameters;
  size_t body = 0;
};

class Parser {
 public:
  explicit Parser(Program& program) : program_(program), tokens_(program.text), slots_(program) {}

  int line() const { return tokens_.line(); }

  void ParseModule() {
    auto& names = scopes_.emplace_back().names;
    names = {{"%tid.x", {kThreadSlot}},   {"%laneid", {kLaneSlot}},     {"%ctaid.x", {kBlockSlot}},
             {"%ntid.x", {kThreadsSlot}}, {"%nctaid.x", {kBlocksSlot}}, {"_", {kSinkSlot}}};
    for (const char* name : {"%tid.y", "%tid.z", "%ctaid.y", "%ctaid.z"}) names[name] = Literal(0);
    for (const char* name : {"%ntid.y", "%ntid.z", "%nctaid.y", "%nctaid.z"}) {
      names[name] = Literal(1);
    }
    names["WARP_SZ"] = Literal(kLanes);
    while (!tokens_.done()) ParseDirective();
    if (entry_ == 0) Fail("no kernel");

    // Functions may be defined after the kernel, so it is translated last.
    tokens_.Seek(entry_);
    ParseKernel();
    program_.dynamic_shared_address = RoundUp(NextSharedAddress(), dynamic_shared_alignment_);
    program_.constants.emplace_back(dynamic_shared_slot_, program_.dynamic_shared_address);
  }

 private:
  void ParseDirective() {
    const std::string_view directive = tokens_.Next();
    if (directive == ".visible" || directive == ".extern" || directive == ".weak") return;
    if (directive == ".version" || directive == ".address_size") {
      tokens_.Next();
    } else if (directive == ".target") {
      std::string_view target = tokens_.Next().substr(std::strlen("sm_"));
      program_.signature.architecture_specific = target.ends_with('a');
      if (target.ends_with('a')) target.remove_suffix(1);
      program_.signature.architecture = static_cast<int>(ParseDigits(target));
    } else if (directive == ".section") {
      tokens_.Next();
      tokens_.SkipBrackets("{", "}");
    } else if (directive == ".func") {
      ParseFunction();
    } else if (directive == ".entry") {
      if (entry_ != 0) Fail("a second kernel");
      entry_ = tokens_.position();
      while (tokens_.Peek() != "{") tokens_.Next();
      tokens_.SkipBrackets("{", "}");
    } else {
      ParseDeclaration(directive);
    }
  }

  Variable ParseVariable() {
    Variable variable;
    bool is_pointer = false;
    while (tokens_.Peek().starts_with('.')) {
      const std::string_view word = tokens_.Next().substr(1);
      if (const std::optional<Type> type = Type::Named(word)) {
        variable.element_bytes = type->bytes();
      } else if (word == "align") {
        const uint64_t alignment = tokens_.Number();
        if (!is_pointer) variable.alignment = alignment;
      } else if (word == "ptr" || word == "global") {
        is_pointer = true;
      } else {
        Fail("an unknown attribute .", word);
      }
    }
    if (variable.element_bytes == 0) Fail("a variable with no type");
    variable.name = tokens_.Next();
    variable.alignment = std::max<uint64_t>(variable.alignment, variable.element_bytes);
    variable.bytes = variable.element_bytes;
    if (tokens_.Take("[")) {
      variable.bytes *= tokens_.AtNumber() ? tokens_.Number() : 0;
      tokens_.Expect("]");
    }
    return variable;
  }

  void ParseParameters(std::vector<Variable>& parameters) {
    if (!tokens_.Take("(")) return;
    for (; !tokens_.Take(")"); tokens_.Take(",")) {
      tokens_.Expect(".param");
      parameters.push_back(ParseVariable());
    }
  }

  void ParseFunction() {
    Function function;
    ParseParameters(function.parameters);
    const std::string_view name = tokens_.Next();
    ParseParameters(function.parameters);
    if (tokens_.Take(";")) return;
    function.body = tokens_.position();
    functions_[name] = std::move(function);
    tokens_.SkipBrackets("{", "}");
  }

  void ParseKernel() {
    Signature& signature = program_.signature;
    signature.name = tokens_.Next();
    std::vector<Variable> parameters;
    ParseParameters(parameters);
    uint64_t end = 0;
    for (const Variable& parameter : parameters) {
      const uint64_t begin = RoundUp(end, parameter.alignment);
      end = begin + parameter.bytes;
      signature.parameters.push_back({begin, end});
      Declare(parameter.name, Space::kParameter, slots_.Constant(begin));
    }
    while (tokens_.Peek() != "{") {
      const std::string_view directive = tokens_.Next();
      int product = static_cast<int>(tokens_.Number());
      while (tokens_.Take(",")) product *= static_cast<int>(tokens_.Number());
      if (directive == ".reqntid") signature.min_threads = product;
      if (directive == ".reqntid" || directive == ".maxntid") {
        signature.max_threads = product;
      } else if (directive != ".minnctapersm" && directive != ".maxnreg") {
        Fail("an unknown directive ", directive);
      }
    }
    ParseBlock();
    if (!scopes_.back().branches.empty()) {
      Fail("an unknown label ", scopes_.back().branches[0].second);
    }
    program_.instructions.push_back({.line = line(), .kind = Instruction::Kind::kExit});
  }

  void Declare(std::string_view name, Space space, int slot) {
    scopes_.back().names[name] = {.slot = slot, .space = space};
  }

  uint64_t NextSharedAddress() const {
    return program_.shared.empty() ? kFirstSharedAddress : program_.shared.back().end + kSharedGap;
  }

  void ParseDeclaration(std::string_view space) {
    if (space == ".reg") return ParseRegisters();
    if (space == ".pragma") {
      while (tokens_.Next() != ";") {
      }
      return;
    }
    const bool is_table = space == ".global" || space == ".const";
    if (!is_table && space != ".shared" && space != ".local" && space != ".param") {
      Fail("an unknown directive ", space);
    }
    const Variable variable = ParseVariable();
    const auto place = [&](std::vector<Range>& ranges, uint64_t first) {
      const uint64_t begin = RoundUp(first, variable.alignment);
      ranges.push_back({begin, begin + variable.bytes});
      return slots_.Constant(begin);
    };
    if (is_table) {
      Declare(variable.name, Space::kGlobal, slots_.Constant(ParseTable(variable)));
    } else if (space != ".shared") {
      // The arguments and results of calls are local variables here.
      const uint64_t end = program_.local.empty() ? 0 : program_.local.back().end;
      Declare(variable.name, Space::kLocal, place(program_.local, end + kLocalGap));
    } else if (variable.bytes == 0) {
      dynamic_shared_alignment_ = std::max(dynamic_shared_alignment_, variable.alignment);
      Declare(variable.name, Space::kShared, dynamic_shared_slot_);
    } else {
      // Every inlined copy of a function has the same shared variables.
      const auto [entry, is_new] = shared_slots_.try_emplace(tokens_.position());
      if (is_new) {
        entry->second = place(program_.shared, NextSharedAddress());
        int& total = program_.signature.static_shared_bytes;
        total = static_cast<int>(RoundUp(total, variable.alignment) + variable.bytes);
      }
      Declare(variable.name, Space::kShared, entry->second);
    }
    tokens_.Expect(";");
  }

  // Returns the table's address.
  uint64_t ParseTable(const Variable& variable) {
    std::vector<std::byte>& table = program_.tables.emplace_back(variable.bytes);
    if (tokens_.Take("=")) {
      const bool is_list = tokens_.Take("{");
      size_t offset = 0;
      do {
        const uint64_t value = tokens_.Number();
        if (offset >= table.size()) Fail("too many initial values");
        std::memcpy(&table[offset], &value, variable.element_bytes);
        offset += variable.element_bytes;
      } while (tokens_.Take(","));
      if (is_list) tokens_.Expect("}");
    }
    return reinterpret_cast<uint64_t>(table.data());
  }

  void ParseRegisters() {
    if (!Type::Named(tokens_.Next().substr(1))) Fail("an unknown type");
    do {
      const std::string_view name = tokens_.Next();
      if (tokens_.Take("<")) {
        scopes_.back().families[name].assign(tokens_.Number(), kNoSlot);
        tokens_.Expect(">");
      } else {
        Declare(name, Space::kGeneric, slots_.NewRegister());
      }
    } while (tokens_.Take(","));
    tokens_.Expect(";");
  }

  void ParseBlock() {
    tokens_.Expect("{");
    scopes_.emplace_back();
    while (!tokens_.Take("}")) {
      if (tokens_.Peek() == "{") {
        ParseBlock();
      } else if (tokens_.Peek(1) == ":") {
        AddLabel(tokens_.Next());
        tokens_.Next();
      } else if (tokens_.Peek().starts_with('.')) {
        ParseDeclaration(tokens_.Next());
      } else if (!tokens_.Take(";")) {
        ParseInstruction();
      }
    }
    CloseScope();
  }

  void AddLabel(std::string_view name) {
    scopes_.back().labels[name] = program_.instructions.size();
    slots_.NoteLabel();
  }

  void CloseScope() {
    const Scope scope = std::move(scopes_.back());
    scopes_.pop_back();
    for (const auto& [branch, label] : scope.branches) {
      if (const auto found = scope.labels.find(label); found != scope.labels.end()) {
        program_.instructions[branch].offset = static_cast<int64_t>(found->second);
      } else {
        scopes_.back().branches.emplace_back(branch, label);
      }
    }
  }

  void ParseInstruction() {
    Instruction prototype;
    if (tokens_.Take("@")) {
      prototype.guard_is_negated = tokens_.Take("!");
      prototype.guard = Find(tokens_.Next()).slot;
      slots_.NoteRead(prototype.guard);
    }
    const std::string_view opcode = tokens_.Next();
    prototype.line = line();
    const bool returns = opcode == "ret" || opcode == "ret.uni";
    if (opcode == "exit" || (returns && call_depth_ == 0)) {
      prototype.kind = Instruction::Kind::kExit;
      program_.instructions.push_back(prototype);
    } else if (returns || opcode == "bra" || opcode == "bra.uni") {
      AddBranch(prototype, returns ? kReturnLabel : tokens_.Next());
    } else if (opcode == "call" || opcode == "call.uni") {
      InlineCall(prototype);
    } else {
      std::vector<Operand> operands;
      for (; tokens_.Peek() != ";"; tokens_.Take(",")) operands.push_back(ParseOperand());
      Statement(program_, slots_, prototype, opcode, std::move(operands)).Decode();
    }
    tokens_.Expect(";");
  }

  void AddBranch(Instruction branch, std::string_view label) {
    scopes_.back().branches.emplace_back(program_.instructions.size(), label);
    branch.kind = Instruction::Kind::kBranch;
    program_.instructions.push_back(std::move(branch));
  }

  // Parses the callee's body again, with its parameters bound to the caller's variables.
  void InlineCall(Instruction call) {
    std::vector<Operand> arguments;
    const auto parse_arguments = [&] {
      if (!tokens_.Take("(")) return;
      for (; !tokens_.Take(")"); tokens_.Take(",")) arguments.push_back(Find(tokens_.Next()));
    };
    parse_arguments();
    tokens_.Take(",");
    const std::string_view name = tokens_.Next();
    tokens_.Take(",");
    parse_arguments();
    const auto found = functions_.find(name);
    if (found == functions_.end()) Fail("an unknown function ", name);
    const Function& function = found->second;
    if (arguments.size() != function.parameters.size()) Fail("a wrong number of arguments");
    if (++call_depth_ > kMaxCallDepth) Fail("recursion");

    Scope& scope = scopes_.emplace_back();
    for (size_t i = 0; i < arguments.size(); ++i) {
      scope.names[function.parameters[i].name] = arguments[i];
    }
    if (call.guard != kNoSlot) {
      call.guard_is_negated = !call.guard_is_negated;
      AddBranch(call, kReturnLabel);
    }
    const size_t position = tokens_.position();
    tokens_.Seek(function.body);
    ParseBlock();
    tokens_.Seek(position);
    AddLabel(kReturnLabel);
    CloseScope();
    --call_depth_;
  }

  Operand Literal(uint64_t bits) {
    return {
        .slot = slots_.Constant(bits), .offset = static_cast<int64_t>(bits), .is_literal = true};
  }

  Operand Find(std::string_view name) {
    const size_t digits = name.find_last_not_of("0123456789") + 1;
    for (size_t depth = scopes_.size(); depth-- > 0;) {
      Scope& scope = scopes_[depth];
      if (const auto found = scope.names.find(name); found != scope.names.end()) {
        return found->second;
      }
      const auto family = scope.families.find(name.substr(0, digits));
      if (family == scope.families.end() || digits == name.size()) continue;
      const uint64_t number = ParseDigits(name.substr(digits));
      if (number >= family->second.size()) continue;
      int& slot = family->second[number];
      if (slot == kNoSlot) slot = slots_.NewRegister();
      return {slot};
    }
    Fail("an unknown name ", name);
  }

  Operand ParseValue() {
    return tokens_.AtNumber() ? Literal(tokens_.Number()) : Find(tokens_.Next());
  }

  Operand ParseOperand() {
    Operand operand;
    if (tokens_.Take("{")) {
      for (; !tokens_.Take("}"); tokens_.Take(",")) operand.list.push_back(ParseValue().slot);
      if (operand.list.empty()) Fail("an empty list");
    } else if (tokens_.Take("[")) {
      const Operand base = ParseValue();
      operand = {.slot = base.slot, .space = base.space, .is_address = true};
      if (tokens_.Take("+")) operand.offset = static_cast<int64_t>(tokens_.Number());
      if (tokens_.Take(",")) operand.list = ParseOperand().list;
      tokens_.Expect("]");
    } else {
      const bool is_negated = tokens_.Take("!");
      operand = ParseValue();
      operand.is_negated = is_negated;
      if (tokens_.Take("|")) operand = {.list = {operand.slot, ParseValue().slot}};
    }
    return operand;
  }

  // No label in the text has a space in it.
  static constexpr std::string_view kReturnLabel = "end of call";

  Program& program_;
  Tokens tokens_;
  SlotTable slots_;
  std::deque<Scope> scopes_;
  std::unordered_map<std::string_view, Function> functions_;
  // By the position of the declaration.
  std::unordered_map<size_t, int> shared_slots_;
  const int dynamic_shared_slot_ = slots_.NewConstant();
  uint64_t dynamic_shared_alignment_ = 16;
  size_t entry_ = 0;
  int call_depth_ = 0;
};

}  // namespace

void Fail(std::string_view message, std::string_view detail) {
  throw Error{std::string(message).append(detail)};
}

std::string DescribeLine(const Program& program, int line) {
  constexpr size_t kLongest = 120;
  size_t begin = 0;
  for (int i = 1; i < line; ++i) begin = program.text.find('\n', begin) + 1;
  begin = std::min(program.text.find_first_not_of(" \t", begin), program.text.size());
  const size_t length = std::min(program.text.find('\n', begin) - begin, kLongest);
  return absl::StrCat("line ", line, " of the PTX (", program.text.substr(begin, length), ")");
}

absl::StatusOr<std::shared_ptr<const Program>> Translate(std::string_view text) {
  auto program = std::make_shared<Program>();
  program->text = text;
  Parser parser(*program);
  try {
    parser.ParseModule();
  } catch (const Error& error) {
    return absl::InvalidArgumentError(
        absl::StrCat(error.message, " at ", DescribeLine(*program, parser.line())));
  }
  return program;
}

const Signature& SignatureOf(const Program& program) { return program.signature; }

}  // namespace halfpipe::cuda::ptx
