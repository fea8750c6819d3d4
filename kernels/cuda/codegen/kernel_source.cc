#include "kernels/cuda/codegen/kernel_source.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/check.h"
#include "kernels/compiler/compile_meter.h"
#include "kernels/cuda/kernel/abi.h"

namespace halfpipe::cuda {
namespace {

using Kind = Instruction::Kind;

// A tape that costs more takes one element per thread. Compile time grows with the width, and such
// a tape is not bound by memory anyway.
constexpr int kMostWideCost = 128;
// Operations that cost this much come from CUDA's math library, and are called instead of inlined.
constexpr int kLeastCalledCost = 30;
// This many loads are hoisted above the arithmetic, so that their latencies overlap. More would
// cost registers.
constexpr int kEarlyLoads = 4;
// In a kernel that holds its rows, the loads of any pass are hoisted to the start, up to this many
// bytes for each element.
constexpr int kEarlyHeldBytes = 8;

// The argument words of one instruction, as kernel/abi.h lists them.
int WordCount(const TapeKernel& kernel, const Instruction& instruction) {
  const int rank = kernel.rank;
  switch (instruction.kind) {
    case Kind::kConstant:
    case Kind::kLookup:
      return 1;
    case Kind::kIota:
    case Kind::kLoad:
    case Kind::kStore:
      return 1 + rank;
    case Kind::kGather:
    case Kind::kContains:
      return 3 + rank;
    case Kind::kLoadParts:
      return 1 + rank + static_cast<int>(kernel.ConcatOf(instruction).parts.size()) * (3 + rank);
    case Kind::kApply:
    case Kind::kReduce:
    case Kind::kReceive:
      return 0;
    case Kind::kYield:
      break;
  }
  HP_UNREACHABLE();
}

// The cost of the code that is inlined once for each lane. A call counts as 1.
int InlinedCost(const Tape& tape) {
  int total = 0;
  for (const Instruction& instruction : tape) {
    const int cost = instruction.kind == Kind::kApply ? InfoOf(instruction.op).cost : 1;
    total += cost >= kLeastCalledCost ? 1 : cost;
  }
  return total;
}

std::string Preamble(absl::string_view header) {
  return absl::StrCat("#include \"kernels/cuda/kernel/", header, "\"\n",
                      "using namespace halfpipe;\nusing namespace halfpipe::kernel;\n");
}

// `bounds` is the declaration's first part, with the launch bounds.
std::string WholeSource(absl::string_view header, absl::string_view parameter,
                        absl::string_view body, absl::string_view bounds = "HP_KERNEL") {
  return absl::StrCat(Preamble(header), bounds, " void ", kKernelName, "(HP_PARAMETER ", parameter,
                      " arguments) {\n", body, "}\n");
}

// Values of elements are named v0, v1, ... and computed anew in each pass that needs them. Values
// of whole rows are named r0, r1, ... and computed once. A kernel that holds its rows computes each
// value once for each held group, and appends the group's suffix to its name.
class Emitter {
 public:
  explicit Emitter(TapeKernel& kernel)
      : kernel_(kernel), tape_(kernel.tape), size_(static_cast<int>(tape_.size())) {
    kernel_.words = kernel.rank;
    for (const Instruction& instruction : tape_) {
      first_word_.push_back(kernel_.words);
      kernel_.words += WordCount(kernel, instruction);
      int pass = 0;
      for (const int operand : instruction.operands) {
        if (operand >= 0) pass = std::max(pass, pass_[operand]);
      }
      pass_.push_back(instruction.kind == Kind::kReduce ? pass + 1 : pass);
      kernel.passes = std::max(kernel.passes, pass_.back() + 1);
    }
  }

  std::string Source() {
    Line("const Header& header = arguments.header;");
    Line("const Word* w = arguments.words;");
    const bool crosses = kernel_.crossing.axis >= 0;
    const char* header = "lanes.h";
    if (kernel_.holds_rows) {
      header = "short_rows.h";
      Rows("ShortRowTeam");
    } else if (kernel_.row_rank > 0) {
      header = crosses ? "columns.h" : "rows.h";
      Rows(crosses ? "ColumnTeam" : "RowTeam");
    } else if (crosses) {
      header = "tiles.h";
      Tiles();
    } else {
      Line("for (MapWalk<", kernel_.rank, ", ", kernel_.width, "> at(header, w); at.Next();) {");
      Elements(0);
      Line("}");
    }
    return WholeSource(header,
                       kernel_.words > kernel::kMaxInlineWords
                           ? "SpilledArguments"
                           : absl::StrCat("Arguments<", kernel_.words, ">"),
                       body_);
  }

  std::string FusedSource(const KernelBody& body) {
    Line("struct Tape {");
    Line("static constexpr int kRank = ", kernel_.rank, ", kWidth = ", kernel_.width,
         ", kSiblings = ", body.siblings, ";");
    Line(
        "static HP_DEVICE void Run(const Header& header, const Word* w, "
        "const Spot<kRank, kWidth>& at, const Lanes<float, kWidth>& received) {");
    Elements(0);
    Line("}};");
    Line("using Body = ", body.type, ";");
    Line("HP_BOUNDED_KERNEL(Body::kThreads, Body::kResidentBlocks) void ", kKernelName,
         "(HP_PARAMETER SiblingArguments<Body::Arguments, ", kernel_.words,
         ", Tape::kSiblings> all) {");
    Line("const auto& arguments = all.of[static_cast<unsigned>(BlockInGrid()) % Tape::kSiblings];");
    Line("Body::Run(arguments.own, Epilogue<Tape>(arguments.tape.header, arguments.tape.words));");
    Line("}");
    return Preamble(body.header) + body_;
  }

 private:
  template <typename... Parts>
  void Line(const Parts&... parts) {
    absl::StrAppend(&body_, parts..., "\n");
  }

  bool IsPerRow(int i) const { return tape_[i].per_row || tape_[i].kind == Kind::kReduce; }
  bool IsFedIn(int i, int pass) const {
    return tape_[i].kind == Kind::kReduce && pass_[i] == pass + 1;
  }
  bool IsStoredIn(int i, int pass) const {
    return tape_[i].kind == Kind::kStore && pass_[i] == pass;
  }

  bool Crosses(int i) const { return std::ranges::count(kernel_.crossing.instructions, i) > 0; }
  bool IsTiled(int i) const { return kernel_.row_rank == 0 && Crosses(i); }

  void Tiles() {
    Line("const Tile<", kernel_.rank, ", ", kernel_.crossing.axis, "> tile(header, w);");
    bool drains = false;
    for (const int i : kernel_.crossing.instructions) {
      Line("HP_SHARED SharedTile<", TypeName(tape_[i].dtype), "> tile", i, ";");
      if (tape_[i].kind == Kind::kLoad) Line("tile", i, ".Fill(w + ", first_word_[i], ", tile);");
      drains = drains || tape_[i].kind == Kind::kStore;
    }
    Line("SyncBlock();");
    Line("HP_NO_UNROLL");
    Line("for (TileWalk<", kernel_.rank, ", ", kernel_.crossing.axis, ", ", kernel_.width,
         "> at(tile); at.Next();) {");
    Elements(0);
    Line("}");
    if (drains) Line("SyncBlock();");
    for (const int i : kernel_.crossing.instructions) {
      if (tape_[i].kind == Kind::kStore) Line("tile", i, ".Drain(w + ", first_word_[i], ", tile);");
    }
  }

  void Rows(absl::string_view team) {
    // Marks the values to emit once per row. A constant that both per-row and per-element values
    // read is emitted in both forms.
    std::vector<bool> of_row(size_);
    for (int i = size_ - 1; i >= 0; --i) {
      if (IsPerRow(i)) of_row[i] = true;
      if (of_row[i] && tape_[i].kind != Kind::kReduce) MarkOperands(i, of_row);
    }
    Line("using SomeTeam = ", team, ";");
    Line("const SomeTeam team(header);");
    Line("const auto row = team.Start<", kernel_.rank, ", ", kernel_.row_rank, ">(w);");
    if (kernel_.holds_rows) HoldGroups();
    for (int pass = 0; pass < kernel_.passes; ++pass) {
      for (int i = 0; i < size_; ++i) {
        if (!of_row[i] || pass_[i] != pass || tape_[i].kind == Kind::kReduce) continue;
        if (tape_[i].kind == Kind::kStore) {
          Line("if (team.Runs(", pass, ") && team.Leads()) ", Expression(i, true), ";");
        } else {
          Line("const auto r", i, " = ", Expression(i, true), ";");
        }
      }
      Pass(pass);
    }
  }

  void Pass(int pass) {
    bool has_work = false;
    for (int i = 0; i < size_; ++i) {
      has_work = has_work || IsFedIn(i, pass) || (IsStoredIn(i, pass) && !IsPerRow(i));
      if (!IsFedIn(i, pass)) continue;
      Line("Reducer<reductions::", InfoOf(tape_[i].op).id, ", SomeTeam> reducer", i, "(", pass,
           ", ", kernel_.reductions++, ");");
    }
    kernel_.last_pass_has_elements = has_work;
    if (!has_work) return;
    if (kernel_.holds_rows) {
      HeldElements(pass);
    } else {
      WalkMembers(pass);
    }
    for (int i = 0; i < size_; ++i) {
      if (IsFedIn(i, pass)) Line("const auto r", i, " = reducer", i, ".Finish(team);");
    }
    Line("if (team.StopsAfter(", pass, ")) return;");
  }

  void WalkMembers(int pass) {
    Line("HP_NO_UNROLL");
    Line("for (int turn = 0; team.Runs(", pass, ") && turn < team.turns(); ++turn) {");
    Line("HP_NO_UNROLL");
    Line("for (RowWalk<", kernel_.rank, ", ", kernel_.row_rank, ", ", kernel_.width,
         "> at(team, turn, w, row); at.Next();) {");
    Elements(pass);
    Line("}");
    for (int i = 0; i < size_; ++i) {
      if (IsFedIn(i, pass)) Line("reducer", i, ".EndTurn(turn);");
    }
    Line("}");
  }

  static std::string Suffix(int group) { return absl::StrCat("_", group); }

  void HoldGroups() {
    for (int group = 0; group < kernel::kHeldGroups; ++group) {
      Line("const HeldGroup<", kernel_.rank, "> at", Suffix(group), "(team, ", group, ", row);");
    }
    held_.resize(size_);
    int64_t bytes = 0;
    for (int i = 0; i < size_; ++i) {
      if (tape_[i].kind != Kind::kLoad || IsPerRow(i)) continue;
      bytes += SizeOf(tape_[i].dtype);
      if (bytes <= kEarlyHeldBytes) Hold(i);
    }
  }

  // Emits an instruction for each held group.
  void Hold(int i) {
    held_[i] = true;
    for (int group = 0; group < kernel::kHeldGroups; ++group) {
      const std::string suffix = Suffix(group);
      if (tape_[i].kind == Kind::kStore || tape_[i].kind == Kind::kReduce) {
        Line("if (at", suffix, ".exists) ", Expression(i, false, suffix), ";");
      } else {
        Line("const auto v", i, suffix, " = ", Expression(i, false, suffix), ";");
      }
    }
  }

  void HeldElements(int pass) {
    const std::vector<bool> needed = NeededIn(pass);
    for (int i = 0; i < size_; ++i) {
      if (needed[i] && !held_[i]) Hold(i);
      if (IsFedIn(i, pass)) Line("reducer", i, ".EndTurn(0);");
    }
  }

  // Marks the instructions that a pass runs for each element.
  std::vector<bool> NeededIn(int pass) const {
    std::vector<bool> needed(size_);
    for (int i = size_ - 1; i >= 0; --i) {
      needed[i] = IsFedIn(i, pass) || (!IsPerRow(i) && (needed[i] || IsStoredIn(i, pass)));
      if (needed[i]) MarkOperands(i, needed);
    }
    return needed;
  }

  // Emits the body of a pass's loop, which handles one thread's group of elements.
  void Elements(int pass) {
    std::vector<bool> needed = NeededIn(pass);
    for (int i = 0, early = 0; i < size_ && early < kEarlyLoads; ++i) {
      if (!needed[i] || tape_[i].kind != Kind::kLoad || IsTiled(i)) continue;
      Line("  const auto v", i, " = ", Expression(i, false), ";");
      needed[i] = false;
      ++early;
    }
    for (int i = 0; i < size_; ++i) {
      if (!needed[i]) continue;
      if (tape_[i].kind == Kind::kStore || tape_[i].kind == Kind::kReduce) {
        Line("  ", Expression(i, false), ";");
      } else {
        Line("  const auto v", i, " = ", Expression(i, false), ";");
      }
    }
  }

  void MarkOperands(int i, std::vector<bool>& marks) const {
    for (const int operand : tape_[i].operands) {
      if (operand >= 0) marks[operand] = true;
    }
  }

  std::string Operands(int i, bool for_row, absl::string_view suffix) const {
    std::string text;
    for (const int operand : tape_[i].operands) {
      if (operand < 0) continue;
      const bool of_row = for_row || IsPerRow(operand);
      absl::StrAppend(&text, text.empty() ? "" : ", ", of_row ? "r" : "v", operand,
                      of_row ? "" : suffix);
    }
    return text;
  }

  std::string Expression(int i, bool for_row, absl::string_view suffix = "") const {
    const Instruction& instruction = tape_[i];
    const absl::string_view type = TypeName(instruction.dtype);
    const std::string words = absl::StrCat("w + ", first_word_[i]);
    const std::string place = absl::StrCat(words, for_row ? ", row" : ", at", suffix);
    const std::string operands = Operands(i, for_row, suffix);
    const OpInfo& op = InfoOf(instruction.op);
    const int width = for_row ? 1 : kernel_.width;
    switch (instruction.kind) {
      case Kind::kConstant:
        return absl::StrCat(instruction.lane == Lane::kFloat ? "Float" : "Integer", "Constant(",
                            words, ")");
      case Kind::kIota:
        return absl::StrCat("Iota(", place, ")");
      case Kind::kLoad:
        if (IsTiled(i)) return absl::StrCat("tile", i, ".Load(at)");
        return absl::StrCat(Crosses(i) ? "LoadApart<" : "Load<", type, ">(", place, ")");
      case Kind::kLoadParts: {
        const auto name = [](std::string* out, DType dtype) {
          absl::StrAppend(out, TypeName(dtype));
        };
        return absl::StrCat("LoadParts<",
                            absl::StrJoin(kernel_.ConcatOf(instruction).types, ", ", name), ">(",
                            place, ")");
      }
      case Kind::kGather:
        return absl::StrCat("Gather<", type, ">(",
                            kernel_.row_rank > 0 ? "team.fault()" : "header.fault", ", ", place,
                            ", ", operands, ")");
      case Kind::kContains:
        return absl::StrCat("Contains(", place, ", ", operands, ")");
      case Kind::kApply:
        return absl::StrCat(op.cost >= kLeastCalledCost ? "ApplyByCall<" : "Apply<", width,
                            ", bodies::", op.id, ">(", operands, ")");
      case Kind::kLookup:
        return absl::StrCat("Lookup<", width, ", ", type, ">(", words, ", ", operands, ")");
      case Kind::kReduce:
        return absl::StrCat("reducer", i, ".Feed(at", suffix, ", ", operands, ")");
      case Kind::kStore:
        if (IsTiled(i)) return absl::StrCat("tile", i, ".Store(at, ", operands, ")");
        return absl::StrCat("Store<", type, ">(", place, ", ", operands, ")");
      case Kind::kReceive:
        return "received";
      case Kind::kYield:
        break;
    }
    HP_UNREACHABLE();
  }

  TapeKernel& kernel_;
  const Tape& tape_;
  const int size_;
  std::vector<int> first_word_;
  // The first pass in which each value is known.
  std::vector<int> pass_;
  // The instructions that Hold() has emitted.
  std::vector<bool> held_;
  std::string body_;
};

TapeKernel WithoutSource(Tape tape, int rank, int row_rank, std::vector<Concat> concats) {
  TapeKernel kernel;
  kernel.concats = std::move(concats);
  kernel.rank = rank;
  if (std::ranges::find(tape, Kind::kReduce, &Instruction::kind) != tape.end()) {
    kernel.row_rank = row_rank;
  }
  kernel.width = kernel.row_rank > 1 || InlinedCost(tape) > kMostWideCost ? 1 : kernel::kGroup;
  kernel.tape = std::move(tape);
  return kernel;
}

}  // namespace

absl::string_view TypeName(DType dtype) {
  switch (dtype) {
    case DType::kF16:
      return "F16";
    case DType::kBf16:
      return "Bf16";
    case DType::kF32:
      return "F32";
    case DType::kI32:
      return "I32";
    case DType::kI64:
      return "I64";
    case DType::kBool:
      return "Bool";
    case DType::kU8:
      return "U8";
    case DType::kI8:
      return "I8";
  }
  HP_UNREACHABLE();
}

const Concat& TapeKernel::ConcatOf(const Instruction& load_parts) const {
  const auto found = std::ranges::find(concats, load_parts.argument, &Concat::position);
  HP_DCHECK(found != concats.end());
  return *found;
}

int64_t TapeKernel::heap_bytes() const {
  int64_t bytes = HeapBytes(tape) + HeapBytes(concats) + HeapBytes(crossing.instructions);
  for (const Concat& concat : concats) bytes += HeapBytes(concat.types) + HeapBytes(concat.parts);
  return bytes + static_cast<int64_t>(source.capacity()) + kAllocationOverhead;
}

TapeKernel MakeTapeKernel(Tape tape, int rank, int row_rank, std::vector<Concat> concats,
                          Crossing crossing, bool short_rows) {
  TapeKernel kernel = WithoutSource(std::move(tape), rank, row_rank, std::move(concats));
  kernel.holds_rows = short_rows && kernel.row_rank == 1 && kernel.width > 1 && crossing.axis < 0;
  kernel.crossing = std::move(crossing);
  kernel.source = Emitter(kernel).Source();
  return kernel;
}

TapeKernel MakeFusedKernel(const KernelBody& body, Tape tape, int rank,
                           std::vector<Concat> concats) {
  TapeKernel kernel = WithoutSource(std::move(tape), rank, 0, std::move(concats));
  kernel.source = Emitter(kernel).FusedSource(body);
  return kernel;
}

Tape CopyTape(Instruction load, DType to, int target) {
  load.lane = LaneOf(load.dtype);
  Tape tape = {load};
  if (load.lane != LaneOf(to)) {
    HP_DCHECK(IsByte(load.dtype));
    tape.push_back({.kind = Kind::kApply, .op = Op::kIntToF32, .operands = {0, -1, -1}});
  }
  tape.push_back({.kind = Kind::kStore,
                  .dtype = to,
                  .lane = LaneOf(to),
                  .operands = {static_cast<int>(tape.size()) - 1, -1, -1},
                  .argument = target});
  return tape;
}

TapeKernel MakeCopyKernel(DType from, DType to, int rank) {
  return MakeTapeKernel(CopyTape({.kind = Kind::kLoad, .dtype = from, .argument = 0}, to, 1), rank,
                        0);
}

std::string NonFiniteSource() {
  return WholeSource("non_finite/count.h", "NonFiniteArguments", "CountNonFinite(arguments);\n");
}

std::string ScanSource(Op op, DType elements, DType results, int rank) {
  return WholeSource("scan/scan.h", "ScanArguments",
                     absl::StrCat("Scan<totals::", InfoOf(op).id, ", ", TypeName(elements), ", ",
                                  TypeName(results), ", ", rank, ">(arguments);\n"));
}

std::string ShortRowSelectionSource(DType scores, DType values) {
  return WholeSource("selection.h", "SelectionArguments",
                     absl::StrCat("SelectFromShortRows<", TypeName(scores), ", ", TypeName(values),
                                  ">(arguments);\n"));
}

std::string BlockSelectionSource(DType scores, DType values) {
  return WholeSource("selection.h", "SelectionArguments",
                     absl::StrCat("BlockSelection<", TypeName(scores), ", ", TypeName(values),
                                  ">(arguments).Run();\n"),
                     "HP_BOUNDED_KERNEL(kMostSelectionThreads, 1)");
}

std::string SortSource(DType elements, DType values) {
  return WholeSource("sort.h", "SortArguments",
                     absl::StrCat("TileSort<", TypeName(elements), ", ", TypeName(values), ", ",
                                  values == DType::kI64 ? "Word" : "int", ">(arguments).Run();\n"));
}

std::string ScatterSource(DType ids, DType updates, DType table, bool adds) {
  return WholeSource(
      "scatter.h", "ScatterArguments",
      absl::StrCat("Scatter<", TypeName(ids), ", ", TypeName(updates), ", ", TypeName(table),
                   adds ? ", true" : ", false", ">(arguments).Run();\n"));
}

}  // namespace halfpipe::cuda
