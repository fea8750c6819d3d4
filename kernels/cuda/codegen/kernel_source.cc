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

std::string WholeSource(absl::string_view header, absl::string_view parameter,
                        absl::string_view body) {
  return absl::StrCat(Preamble(header), "HP_KERNEL void ", kKernelName, "(HP_PARAMETER ", parameter,
                      " arguments) {\n", body, "}\n");
}

// Values of elements are named v0, v1, ... and computed anew in each pass that needs them. Values
// of whole rows are named r0, r1, ... and computed once.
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
    if (kernel_.row_rank == 0) {
      Line("for (MapWalk<", kernel_.rank, ", ", kernel_.width, "> at(header, w); at.Next();) {");
      Elements(0);
      Line("}");
    } else {
      Rows();
    }
    return WholeSource(kernel_.row_rank == 0 ? "lanes.h" : "rows.h",
                       kernel_.words > kernel::kMaxInlineWords
                           ? "SpilledArguments"
                           : absl::StrCat("Arguments<", kernel_.words, ">"),
                       body_);
  }

  std::string FusedSource(const KernelBody& body) {
    Line("struct Tape {");
    Line("static constexpr int kRank = ", kernel_.rank, ", kWidth = ", kernel_.width, ";");
    Line(
        "static HP_DEVICE void Run(const Header& header, const Word* w, "
        "const Spot<kRank, kWidth>& at, const Lanes<float, kWidth>& received) {");
    Elements(0);
    Line("}};");
    Line("using Body = ", body.type, ";");
    Line("HP_BOUNDED_KERNEL(Body::kThreads, Body::kResidentBlocks) void ", kKernelName,
         "(HP_PARAMETER FusedArguments<Body::Arguments, ", kernel_.words, "> arguments) {");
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

  void Rows() {
    // Marks the values to emit once per row. A constant that both per-row and per-element values
    // read is emitted in both forms.
    std::vector<bool> of_row(size_);
    for (int i = size_ - 1; i >= 0; --i) {
      if (IsPerRow(i)) of_row[i] = true;
      if (of_row[i] && tape_[i].kind != Kind::kReduce) MarkOperands(i, of_row);
    }
    Line("const Team team(header);");
    Line("const auto row = team.Start<", kernel_.rank, ", ", kernel_.row_rank, ">(w);");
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
      Line("Reducer<reductions::", InfoOf(tape_[i].op).id, "> reducer", i, "(", pass, ", ",
           kernel_.reductions++, ");");
    }
    if (!has_work) return;
    Line("for (RowWalk<", kernel_.rank, ", ", kernel_.row_rank, ", ", kernel_.width,
         "> at(team, w, row); team.Runs(", pass, ") && at.Next();) {");
    Elements(pass);
    Line("}");
    for (int i = 0; i < size_; ++i) {
      if (IsFedIn(i, pass)) Line("const auto r", i, " = reducer", i, ".Finish(team);");
    }
    Line("if (team.StopsAfter(", pass, ")) return;");
  }

  // Emits the body of a pass's loop, which handles one thread's group of elements.
  void Elements(int pass) {
    std::vector<bool> needed(size_);
    for (int i = size_ - 1; i >= 0; --i) {
      needed[i] = IsFedIn(i, pass) || (!IsPerRow(i) && (needed[i] || IsStoredIn(i, pass)));
      if (needed[i]) MarkOperands(i, needed);
    }
    for (int i = 0, early = 0; i < size_ && early < kEarlyLoads; ++i) {
      if (!needed[i] || tape_[i].kind != Kind::kLoad) continue;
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

  std::string Operands(int i, bool for_row) const {
    std::string text;
    for (const int operand : tape_[i].operands) {
      if (operand < 0) continue;
      absl::StrAppend(&text, text.empty() ? "" : ", ", for_row || IsPerRow(operand) ? "r" : "v",
                      operand);
    }
    return text;
  }

  std::string Expression(int i, bool for_row) const {
    const Instruction& instruction = tape_[i];
    const absl::string_view type = TypeName(instruction.dtype);
    const std::string words = absl::StrCat("w + ", first_word_[i]);
    const std::string place = absl::StrCat(words, for_row ? ", row" : ", at");
    const std::string operands = Operands(i, for_row);
    const OpInfo& op = InfoOf(instruction.op);
    const int width = for_row ? 1 : kernel_.width;
    switch (instruction.kind) {
      case Kind::kConstant:
        return absl::StrCat(instruction.lane == Lane::kFloat ? "Float" : "Integer", "Constant(",
                            words, ")");
      case Kind::kIota:
        return absl::StrCat("Iota(", place, ")");
      case Kind::kLoad:
        return absl::StrCat("Load<", type, ">(", place, ")");
      case Kind::kLoadParts: {
        const auto name = [](std::string* out, DType dtype) {
          absl::StrAppend(out, TypeName(dtype));
        };
        return absl::StrCat("LoadParts<",
                            absl::StrJoin(kernel_.ConcatOf(instruction).types, ", ", name), ">(",
                            place, ")");
      }
      case Kind::kGather:
        return absl::StrCat("Gather<", type, ">(header, ", place, ", ", operands, ")");
      case Kind::kApply:
        return absl::StrCat(op.cost >= kLeastCalledCost ? "ApplyByCall<" : "Apply<", width,
                            ", bodies::", op.id, ">(", operands, ")");
      case Kind::kLookup:
        return absl::StrCat("Lookup<", width, ", ", type, ">(", words, ", ", operands, ")");
      case Kind::kReduce:
        return absl::StrCat("reducer", i, ".Feed(at, ", operands, ")");
      case Kind::kStore:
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
  }
  HP_UNREACHABLE();
}

const Concat& TapeKernel::ConcatOf(const Instruction& load_parts) const {
  const auto found = std::ranges::find(concats, load_parts.argument, &Concat::position);
  HP_DCHECK(found != concats.end());
  return *found;
}

int64_t TapeKernel::heap_bytes() const {
  int64_t bytes = HeapBytes(tape) + HeapBytes(concats);
  for (const Concat& concat : concats) bytes += HeapBytes(concat.types) + HeapBytes(concat.parts);
  return bytes + static_cast<int64_t>(source.capacity()) + kAllocationOverhead;
}

TapeKernel MakeTapeKernel(Tape tape, int rank, int row_rank, std::vector<Concat> concats) {
  TapeKernel kernel = WithoutSource(std::move(tape), rank, row_rank, std::move(concats));
  kernel.source = Emitter(kernel).Source();
  return kernel;
}

TapeKernel MakeFusedKernel(const KernelBody& body, Tape tape, int rank,
                           std::vector<Concat> concats) {
  TapeKernel kernel = WithoutSource(std::move(tape), rank, 0, std::move(concats));
  kernel.source = Emitter(kernel).FusedSource(body);
  return kernel;
}

TapeKernel MakeCopyKernel(DType from, DType to, int rank) {
  const Lane lane = LaneOf(to);
  return MakeTapeKernel(
      {{.kind = Kind::kLoad, .dtype = from, .lane = lane, .argument = 0},
       {.kind = Kind::kStore, .dtype = to, .lane = lane, .operands = {0, -1, -1}, .argument = 1}},
      rank, 0);
}

const std::string& SelectRunsSource() {
  static const auto* const source =
      new std::string(WholeSource("top_k.h", "SelectArguments", "SelectRuns(arguments);\n"));
  return *source;
}

const std::string& MergeRunsSource() {
  static const auto* const source =
      new std::string(WholeSource("top_k.h", "MergeArguments", "MergeRuns(arguments);\n"));
  return *source;
}

}  // namespace halfpipe::cuda
