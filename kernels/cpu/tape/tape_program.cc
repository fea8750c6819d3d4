// Operands and results stay in their buffers wherever a SIMD loop can read or write them there,
// even as 16-bit floats if there is a loop for that. So `a + b` is one call and uses no register.
#include "kernels/cpu/tape/tape_program.h"

#include <algorithm>
#include <bit>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "kernels/base/check.h"
#include "kernels/cpu/tape/registers.h"
#include "kernels/ops/rounded_table.h"
#include "kernels/simd/processor.h"

namespace halfpipe::cpu {
namespace {

using Kind = Instruction::Kind;
using simd::Form;

constexpr int64_t kBeyondL2Bytes = 2 << 20;
constexpr int64_t kBeyondCachesBytes = 24 << 20;

constexpr DType LaneTypeFor(DType dtype) { return LaneType(LaneOf(dtype)); }

// The best form in which a loop can take elements of `dtype`. With kLanes, they may first need
// converting to f32 or i64.
constexpr Form FormOf(DType dtype) {
  switch (dtype) {
    case DType::kF16:
      return Form::kF16;
    case DType::kBf16:
      return Form::kBf16;
    case DType::kF32:
    case DType::kI32:
    case DType::kI64:
    case DType::kBool:
      break;
  }
  return Form::kLanes;
}

class Compiler {
 public:
  Compiler(const Plan& plan, const LoopNest& nest, const Recipe& recipe)
      : plan_(plan),
        nest_(nest),
        recipe_(recipe),
        tape_(nest.tape),
        program_{.frame = Frame(nest, recipe.is_epilogue),
                 .locations = {Location{.kind = Location::Kind::kFixed}}},
        narrow_(program_.frame.columns < kNarrowRow),
        looks_up_(nest.Has(Kind::kLookup)),
        values_(tape_.size(), 0),
        uses_(tape_.size(), 0),
        stores_(tape_.size(), -1) {
    program_.walks.reserve(nest.accesses.size());
    program_.moving_locations.reserve(nest.accesses.size() + recipe.supplied.size());
    program_.locations.reserve(tape_.size() + 1);
    program_.operations.reserve(tape_.size());
    for (int index = 0; std::cmp_less(index, nest.accesses.size()); ++index) {
      program_.walks.emplace_back(plan, nest, program_.frame, index);
    }
  }

  TapeProgram Run() && {
    for (int64_t index = 0; index < std::ssize(recipe_.supplied); ++index) {
      const Instruction& supplied = tape_[recipe_.supplied[index]];
      const bool per_row = supplied.kind == Kind::kReduce && !recipe_.columnwise;
      const Spread spread = per_row ? Spread::kPerRow : Spread::kPerElement;
      values_[recipe_.supplied[index]] =
          AddLocation({Location::Kind::kSupplied, spread, LaneType(supplied.lane), index});
    }
    CountUses();
    for (int index = 0; index < std::ssize(tape_); ++index) {
      if (uses_[index] > 0 && values_[index] == 0) values_[index] = Emit(index);
    }
    for (const int root : recipe_.roots) {
      if (tape_[root].kind != Kind::kStore) program_.results.push_back(values_[root]);
    }
    if (!recipe_.is_epilogue && !recipe_.columnwise) ChooseStreams();
    if (HasEvenRowsThroughout()) program_.frame.plane_rows = kMaxElements;
    ListBufferWalks();
    AssignRegisters(recipe_.block_columns, program_);
    return std::move(program_);
  }

 private:
  void CountUses() {
    for (const int root : recipe_.roots) ++uses_[root];
    for (int index = static_cast<int>(tape_.size()); index-- > 0;) {
      if (uses_[index] == 0 || values_[index] != 0) continue;
      const Instruction& instruction = tape_[index];
      for (const int operand : instruction.operands) {
        if (operand >= 0) ++uses_[operand];
      }
      if (instruction.kind == Kind::kStore) stores_[instruction.operands[0]] = index;
      program_.cost += instruction.kind == Kind::kApply ? InfoOf(instruction.op).cost : 2;
    }
  }

  void ListBufferWalks() {
    std::vector<int>& walks = program_.buffer_walks;
    for (size_t index = 0; index < tape_.size(); ++index) {
      if (uses_[index] == 0 || !tape_[index].has_access()) continue;
      const int access = tape_[index].argument;
      if (nest_.accesses[access].buffer != kNoBuffer) walks.push_back(access);
    }
    for (const std::vector<int>& parts : program_.concats) {
      walks.insert(walks.end(), parts.begin(), parts.end());
    }
  }

  // Whether rows are evenly spaced in every access of the tape. The step's other accesses, such as
  // a product's operands, do not matter here.
  bool HasEvenRowsThroughout() const {
    return std::ranges::all_of(tape_, [&](const Instruction& instruction) {
      return !instruction.has_access() || program_.walks[instruction.argument].rows.is_even();
    });
  }

  // Whether the access is one sequential memory stream through a buffer of at least `bytes`.
  bool IsLongRun(const Walk& walk, int64_t bytes) const {
    if (walk.access->buffer == kNoBuffer) return false;
    const Buffer& buffer = plan_.buffers[walk.access->buffer];
    const bool is_dense = walk.columns.Steps(1) && (program_.frame.outer_rank == 0 ||
                                                    walk.rows.Steps(program_.frame.columns));
    return is_dense && buffer.cell < 0 && buffer.bytes() >= bytes;
  }

  void ChooseStreams() {
    // A concat's parts are read one after another, so together they are one stream.
    std::set<int> streams;
    for (int access = 0; access < std::ssize(program_.walks); ++access) {
      if (!IsLongRun(program_.walks[access], kBeyondL2Bytes)) continue;
      const std::optional<Window>& window = nest_.accesses[access].window;
      streams.insert(window ? window->position : access);
    }
    const int64_t long_streams = std::ssize(streams);
    if (long_streams == 0 || program_.good_rows > 1) return;
    program_.streams = std::clamp<int64_t>(
        std::bit_floor<uint64_t>(simd::PreferredStreams() / long_streams), 1, kMostStreams);
  }

  // Whether a store should bypass the caches, because its buffer would be evicted before it is
  // read. That takes an extra copy from a register, which slows tapes with table lookups, as those
  // are already bound by their stores.
  bool IsNonTemporal(int access, Spread spread) const {
    return !looks_up_ && spread == Spread::kPerElement &&
           IsLongRun(program_.walks[access], kBeyondCachesBytes);
  }

  Location location(int index) const { return program_.locations[index]; }

  int AddLocation(const Location& added) {
    const auto index = static_cast<int>(program_.locations.size());
    program_.locations.push_back(added);
    if (added.kind == Location::Kind::kMemory || added.kind == Location::Kind::kSupplied) {
      program_.moving_locations.push_back(index);
    }
    return index;
  }

  // Adds an operation whose result goes to a new register, and returns that.
  int Add(Operation operation, DType dtype) {
    operation.locations[0] = AddLocation({Location::Kind::kRegister, operation.spread, dtype});
    program_.operations.push_back(operation);
    return operation.locations[0];
  }

  // Returns a location that holds `value` as f32 or i64 lanes, broadcast to at least `spread`. It
  // adds the conversion if that has not been made yet.
  int Lanes(int value, Spread spread = Spread::kUniform) {
    const Location held = location(value);
    spread = std::max(spread, held.spread);
    if (held.dtype == LaneTypeFor(held.dtype) && held.spread == spread) return value;
    int& converted = conversions_[{value, spread}];
    if (converted != 0) return converted;
    Operation operation{.spread = spread, .locations = {0, value}};
    if (held.spread < spread) {
      operation.kind = Operation::Kind::kSplat;
      operation.locations[1] = Lanes(value);
    } else {
      operation.kernel = simd::FindLoadKernel(held.dtype);
    }
    return converted = Add(operation, LaneTypeFor(held.dtype));
  }

  Spread SpreadOf(int access) const {
    const Walk& walk = program_.walks[access];
    if (!walk.columns.Steps(0)) return Spread::kPerElement;
    if (walk.rows.Steps(0)) return Spread::kUniform;
    return program_.frame.columns == 1 ? Spread::kPerElement : Spread::kPerRow;
  }

  Spread SpreadOfStore(int access) const {
    return program_.frame.columns == 1 ? Spread::kPerElement
                                       : std::max(SpreadOf(access), Spread::kPerRow);
  }

  // Whether SIMD loops can read or write the access's memory directly, with no copy in a register.
  bool IsInPlace(int access, Spread spread) const {
    const Walk& walk = program_.walks[access];
    const Frame& frame = program_.frame;
    if (spread == Spread::kUniform) return true;
    if (!frame.even_rows && !walk.rows.is_even()) return false;
    if (spread == Spread::kPerRow || frame.columns == 1) return walk.rows.stride() == 1;
    return walk.columns.Steps(1) && (!narrow_ || walk.rows.stride() == frame.columns);
  }

  int Memory(int access, Spread spread) {
    return AddLocation({Location::Kind::kMemory, spread, program_.walks[access].dtype, access});
  }

  // If the access is transposed, that is, contiguous from row to row, asks for taller blocks and
  // adds to the cost. Returns whether it can use a SIMD transpose.
  bool CrossesRows(int access) {
    const Walk& walk = program_.walks[access];
    if (!walk.columns.is_even() || walk.columns.stride() <= 1 || walk.rows.stride() != 1)
      return false;
    program_.good_rows = 32;
    program_.cost += 4;
    return program_.frame.even_rows;
  }

  int Emit(int index) {
    const Instruction& instruction = tape_[index];
    const int access = instruction.argument;
    const int operand = instruction.operands[0] < 0 ? 0 : values_[instruction.operands[0]];
    switch (instruction.kind) {
      case Kind::kConstant: {
        const Scalar& constant = nest_.constants[instruction.argument];
        const void* value = &constant.real;
        if (instruction.lane == Lane::kInteger) value = &constant.integer;
        return AddLocation(
            {Location::Kind::kFixed, Spread::kUniform, LaneType(instruction.lane), 0, value});
      }
      case Kind::kIota:
        return Add({Operation::Kind::kOffsets, SpreadOf(access), {}, access}, DType::kI64);
      case Kind::kLoad:
        return EmitLoad(access);
      case Kind::kLoadParts:
        return EmitLoadParts(access);
      case Kind::kGather: {
        const Spread spread = std::max(SpreadOf(access), location(operand).spread);
        return Add({Operation::Kind::kGather, spread, {0, Lanes(operand)}, access},
                   instruction.dtype);
      }
      case Kind::kReduce:
        if (recipe_.columnwise) return Lanes(operand, Spread::kPerElement);
        return Add({.kind = Operation::Kind::kReduce,
                    .spread = Spread::kPerRow,
                    .locations = {0, Lanes(operand, Spread::kPerElement)},
                    .reduce = simd::FindReduceKernel(instruction.op)},
                   LaneType(instruction.lane));
      case Kind::kStore:
        EmitStore(operand, access);
        return 0;
      case Kind::kYield:
        return Lanes(operand, Spread::kPerElement);
      case Kind::kApply:
      case Kind::kLookup:
        return EmitKernel(index);
      case Kind::kReceive:  // always in Recipe::supplied, so never emitted
        break;
    }
    HP_UNREACHABLE();
  }

  int EmitLoad(int access) {
    const Spread spread = SpreadOf(access);
    if (IsInPlace(access, spread)) return Memory(access, spread);
    const DType dtype = program_.walks[access].dtype;
    if (CrossesRows(access) && IsFloat(dtype)) {
      return Add({Operation::Kind::kTranspose, spread, {}, access}, DType::kF32);
    }
    return Add({Operation::Kind::kCollect, spread, {}, access}, dtype);
  }

  // The register keeps the parts' type if they all have one, so that later loops can widen it in
  // registers. Otherwise, or if a part can use a SIMD transpose, it holds lanes.
  int EmitLoadParts(int position) {
    const std::vector<int>& parts = program_.concats.emplace_back(nest_.PartsAt(position));
    Spread spread = SpreadOf(position);
    DType dtype = program_.walks[parts.front()].dtype;
    bool transposes = false;
    for (const int part : parts) {
      spread = std::max(spread, SpreadOf(part));
      transposes = transposes || CrossesRows(part);
      if (program_.walks[part].dtype != dtype) dtype = LaneTypeFor(dtype);
    }
    return Add({.kind = Operation::Kind::kCollectParts,
                .spread = spread,
                .walk = position,
                .concat = static_cast<int>(program_.concats.size()) - 1},
               transposes && IsFloat(dtype) ? DType::kF32 : dtype);
  }

  void EmitStore(int value, int access) {
    if (location(value).kind == Location::Kind::kMemory && location(value).index == access) return;
    const Spread spread = SpreadOfStore(access);
    const DType dtype = program_.walks[access].dtype;
    if (location(value).dtype != dtype || location(value).spread != spread ||
        dtype == DType::kBool) {
      Operation convert{.spread = spread,
                        .locations = {0, Lanes(value, spread)},
                        .kernel = simd::FindStoreKernel(dtype)};
      if (IsInPlace(access, spread) && !IsNonTemporal(access, spread)) {
        convert.locations[0] = Memory(access, spread);
        program_.operations.push_back(convert);
        return;
      }
      value = Add(convert, dtype);
    }
    CrossesRows(access);
    const auto kind = IsNonTemporal(access, spread) ? Operation::Kind::kNonTemporalStore
                                                    : Operation::Kind::kScatter;
    program_.operations.push_back({kind, spread, {0, value}, access});
  }

  // The access of a store that instruction `index` can write its result to directly, or -1.
  int DirectStoreOf(int index, Spread spread) const {
    if (stores_[index] < 0) return -1;
    const Instruction& store = tape_[stores_[index]];
    const bool fits =
        store.dtype == LaneTypeFor(store.dtype) || (IsHalf(store.dtype) && uses_[index] == 1);
    return fits && SpreadOfStore(store.argument) == spread && IsInPlace(store.argument, spread)
               ? store.argument
               : -1;
  }

  // How a loop takes its operands, from fastest to always available: as stored, widened to lanes,
  // or widened and broadcast.
  enum class Operands : uint8_t { kAsHeld, kWidened, kSpreadOut };

  Form FormFor(int value, Spread spread, Operands operands) const {
    const Location held = location(value);
    if (held.spread == spread)
      return operands == Operands::kAsHeld ? FormOf(held.dtype) : Form::kLanes;
    const bool spreads =
        operands == Operands::kSpreadOut || (narrow_ && held.spread == Spread::kPerRow);
    return spreads ? Form::kLanes : Form::kScalar;
  }

  int EmitKernel(int index) {
    const Instruction& instruction = tape_[index];
    const int arity = InfoOf(instruction.op).arity();
    Operation operation;
    for (int i = 0; i < arity; ++i) {
      operation.locations[i + 1] = values_[instruction.operands[i]];
      operation.spread = std::max(operation.spread, location(operation.locations[i + 1]).spread);
    }
    int store = DirectStoreOf(index, operation.spread);
    std::array<Form, 3> forms = {};
    const auto find = [&](Operands operands, Form out) {
      for (int i = 0; i < arity; ++i) {
        forms[i] = FormFor(operation.locations[i + 1], operation.spread, operands);
      }
      operation.kernel = instruction.kind == Kind::kLookup
                             ? simd::FindLookupKernel(instruction.dtype, out, forms[0])
                             : simd::FindOpKernel(instruction.op, out, forms);
      return operation.kernel != nullptr;
    };
    const auto find_any = [&](Form out) {
      return find(Operands::kAsHeld, out) || find(Operands::kWidened, out) ||
             find(Operands::kSpreadOut, out);
    };
    if (store < 0 || !find_any(FormOf(program_.walks[store].dtype))) {
      store = -1;
      find_any(Form::kLanes);
    }

    for (int i = 0; i < arity; ++i) {
      int& operand = operation.locations[i + 1];
      if (forms[i] == Form::kScalar) operand = Lanes(operand);
      if (forms[i] == Form::kLanes) operand = Lanes(operand, operation.spread);
    }
    if (instruction.kind == Kind::kLookup) {
      operation.locations[2] =
          AddLocation({.kind = Location::Kind::kFixed,
                       .fixed = RoundedTable(instruction.op, instruction.dtype)});
    }
    if (store < 0) return Add(operation, LaneType(instruction.lane));
    if (IsNonTemporal(store, operation.spread)) return Add(operation, program_.walks[store].dtype);
    operation.locations[0] = Memory(store, operation.spread);
    program_.operations.push_back(operation);
    return operation.locations[0];
  }

  const Plan& plan_;
  const LoopNest& nest_;
  const Recipe& recipe_;
  const Tape& tape_;
  TapeProgram program_;
  const bool narrow_;
  const bool looks_up_;
  // By instruction: the location of its value, its use count, and a store of it or -1.
  std::vector<int> values_;
  std::vector<int> uses_;
  std::vector<int> stores_;
  std::map<std::pair<int, Spread>, int> conversions_;
};

}  // namespace

int64_t TapeProgram::heap_bytes() const {
  int64_t bytes = HeapBytes(walks) + HeapBytes(buffer_walks) + HeapBytes(locations) +
                  HeapBytes(moving_locations) + HeapBytes(operations) + HeapBytes(results) +
                  HeapBytes(concats);
  for (const std::vector<int>& parts : concats) bytes += HeapBytes(parts);
  for (const Walk& walk : walks) bytes += walk.rows.heap_bytes() + walk.columns.heap_bytes();
  return bytes;
}

TapeProgram CompileTape(const Plan& plan, const LoopNest& nest, const Recipe& recipe) {
  return Compiler(plan, nest, recipe).Run();
}

std::vector<int> OutputsOf(const LoopNest& nest) {
  std::vector<int> outputs = nest.InstructionsOf(Kind::kStore);
  for (const int yield : nest.InstructionsOf(Kind::kYield)) outputs.push_back(yield);
  return outputs;
}

}  // namespace halfpipe::cpu
