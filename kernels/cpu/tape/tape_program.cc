// Operands and results stay in their buffers wherever a SIMD loop can read or write them there,
// even as 16-bit floats if there is a loop for that. So `a + b` is one call and uses no register.
#include "kernels/cpu/tape/tape_program.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "kernels/base/check.h"
#include "kernels/cpu/tape/fuse_runs.h"
#include "kernels/cpu/tape/hoist.h"
#include "kernels/cpu/tape/memory_traffic.h"
#include "kernels/cpu/tape/registers.h"
#include "kernels/ops/rounded_table.h"
#include "kernels/simd/lanes/byte_kernels.h"
#include "kernels/simd/strided_copy.h"

namespace halfpipe::cpu {
namespace {

using Kind = Instruction::Kind;
using simd::Form;
using simd::FormOf;

constexpr DType LaneTypeFor(DType dtype) { return LaneType(LaneOf(dtype)); }

class Compiler {
 public:
  Compiler(std::span<const Buffer> buffers, const LoopNest& nest, const Recipe& recipe)
      : buffers_(buffers),
        nest_(nest),
        recipe_(recipe),
        tape_(nest.tape),
        program_{.frame = Frame(nest, recipe.is_epilogue),
                 .locations = {Location{.kind = Location::Kind::kFixed}},
                 .segment = recipe.segment,
                 .caller_accumulates = recipe.caller_accumulates},
        narrow_(program_.frame.columns < (recipe.is_epilogue ? kNarrowRow : kShortRow)),
        values_(tape_.size(), 0),
        uses_(tape_.size(), 0),
        wrapping_uses_(tape_.size(), 0),
        stores_(tape_.size(), -1) {
    program_.walks.reserve(nest.accesses.size());
    program_.moving_locations.reserve(nest.accesses.size() + recipe.supplied.size());
    program_.locations.reserve(tape_.size() + 1);
    program_.operations.reserve(tape_.size());
    for (int index = 0; std::cmp_less(index, nest.accesses.size()); ++index) {
      program_.walks.emplace_back(buffers, nest, program_.frame, index);
    }
  }

  TapeProgram Run() && {
    for (int64_t index = 0; index < std::ssize(recipe_.supplied); ++index) {
      const Instruction& supplied = tape_[recipe_.supplied[index]];
      const Spread spread = supplied.kind == Kind::kReduce ? Spread::kPerRow : Spread::kPerElement;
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
    if (HasEvenRowsThroughout()) program_.frame.plane_rows = kMaxElements;
    LendGatheredRows(program_);
    HoistInvariants(program_);
    FuseRuns(program_);
    ListBufferWalks();
    PlanTraffic(buffers_, program_);
    AssignRegisters(program_);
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
      const bool stores_i32 = stores_[index] >= 0 && tape_[stores_[index]].dtype == DType::kI32;
      if (instruction.kind == Kind::kApply && instruction.op == Op::kWrapToI32) {
        ++wrapping_uses_[instruction.operands[0]];
        // The store wraps too, so it can take the operand as it is.
        if (stores_i32 && uses_[index] == 1) stores_[instruction.operands[0]] = stores_[index];
      } else if (instruction.kind == Kind::kStore &&
                 (instruction.dtype == DType::kI32 || IsByte(instruction.dtype))) {
        ++wrapping_uses_[instruction.operands[0]];
      }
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

  bool IsNonTemporal(int access) const {
    return BypassesCaches(buffers_[nest_.accesses[access].buffer]);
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

  void Push(Operation operation) {
    if (operation.spread != Spread::kPerElement && operation.kind != Operation::Kind::kReduce)
      operation.effort = 0;
    program_.operations.push_back(operation);
  }

  // Adds an operation whose result goes to a new register, and returns that.
  int Add(Operation operation, DType dtype) {
    operation.locations[0] = AddLocation({Location::Kind::kRegister, operation.spread, dtype});
    Push(operation);
    return operation.locations[0];
  }

  // Returns a location that holds `value` as f32 or i64 lanes, broadcast to at least `spread`. It
  // adds the conversion if that has not been made yet.
  int Lanes(int value, Spread spread = Spread::kUniform) {
    const Location held = location(value);
    spread = std::max(spread, held.spread);
    if (held.dtype == LaneTypeFor(held.dtype) && held.spread == spread) return value;
    int& converted = conversions_[{value, spread, LaneTypeFor(held.dtype)}];
    if (converted != 0) return converted;
    Operation operation{.spread = spread, .locations = {0, value}};
    if (held.spread < spread) {
      operation.kind = Operation::Kind::kSplat;
      operation.locations[1] = Lanes(value);
    } else {
      operation.kernel = simd::FindLoadKernel(held.dtype);
      operation.effort = kLightEffort;
    }
    return converted = Add(operation, LaneTypeFor(held.dtype));
  }

  Operation ByteConversion(int value, DType to) const {
    return {.spread = location(value).spread,
            .locations = {0, value},
            .kernel = simd::FindByteKernel(location(value).dtype, to),
            .effort = kLightEffort};
  }

  // Loops compute on bytes as i32. Any other value is returned as it is.
  int Widened(int value) {
    if (!IsByte(location(value).dtype)) return value;
    int& converted = conversions_[{value, location(value).spread, DType::kI32}];
    if (converted == 0) converted = Add(ByteConversion(value, DType::kI32), DType::kI32);
    return converted;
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
  // adds to the cost. Returns whether both its sides are long enough for a SIMD transpose.
  bool CrossesRows(int access) {
    const Walk& walk = program_.walks[access];
    if (!walk.columns.is_even() || walk.columns.stride() <= 1 || walk.rows.stride() != 1)
      return false;
    program_.good_rows = 32;
    program_.cost += 4;
    constexpr int64_t kMostInterleaved = 4;  // simd::CopyPatch() is faster for so few
    return std::min(walk.columns.stride(), program_.frame.columns) > kMostInterleaved;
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
        return Add({Operation::Kind::kOffsets, SpreadOf(access), {}, access},
                   program_.walks[access].dtype);
      case Kind::kLoad:
        return EmitLoad(access);
      case Kind::kLoadParts:
        return EmitLoadParts(access);
      case Kind::kGather:
        return EmitGather(index, Widened(operand));
      case Kind::kContains:
        return EmitContains(access, Lanes(operand));
      case Kind::kReduce:
        return EmitReduce(instruction.op, Widened(operand));
      case Kind::kStore:
        EmitStore(operand, access);
        return 0;
      case Kind::kYield:
        if (recipe_.caller_accumulates && location(operand).spread == Spread::kPerElement &&
            IsHalf(location(operand).dtype)) {
          return operand;
        }
        return Lanes(operand, Spread::kPerElement);
      case Kind::kApply:
      case Kind::kLookup:
        return EmitKernel(index);
      case Kind::kReceive:  // always in Recipe::supplied, so never emitted
        break;
    }
    HP_UNREACHABLE();
  }

  int EmitGather(int index, int indices) {
    const int access = tape_[index].argument;
    const Walk& walk = program_.walks[access];
    const Operation gather{.kind = Operation::Kind::kGather,
                           .spread = std::max(SpreadOf(access), location(indices).spread),
                           .locations = {0, indices},
                           .walk = access,
                           .effort = kLightEffort};
    const int store = DirectStoreOf(index, gather.spread);
    if (store < 0 || program_.walks[store].dtype != walk.dtype || walk.dtype == DType::kBool) {
      return Add(gather, walk.dtype);
    }
    // Only whole vectors can go around the caches from here.
    const bool copies_vectors =
        location(indices).spread < gather.spread && walk.columns.Steps(1) &&
        program_.frame.columns * SizeOf(walk.dtype) % simd::kLeastStreamedBytes == 0;
    return copies_vectors || !IsNonTemporal(store) ? AddInPlace(gather, store)
                                                   : Add(gather, walk.dtype);
  }

  int EmitContains(int access, int keys) {
    constexpr int kContainsCost = 24;
    program_.cost += kContainsCost;
    return Add({.kind = Operation::Kind::kContains,
                .spread = location(keys).spread,
                .locations = {0, keys},
                .walk = access,
                .effort = kContainsCost},
               DType::kF32);
  }

  int EmitReduce(Op op, int value) {
    const Location held = location(value);
    if (held.spread != Spread::kPerElement || held.dtype == DType::kBool)
      value = Lanes(value, Spread::kPerElement);
    return Add({.kind = Operation::Kind::kReduce,
                .spread = Spread::kPerRow,
                .locations = {0, value},
                .reduce = simd::FindReduceKernel(op, FormOf(location(value).dtype)),
                .effort = program_.segment < kShortRow ? 2 * kLightEffort : kLightEffort,
                .op = op},
               LaneTypeFor(held.dtype));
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

  // Adds an operation whose result goes straight to the buffer of a store.
  int AddInPlace(Operation operation, int access) {
    operation.locations[0] = Memory(access, operation.spread);
    operation.non_temporal = IsNonTemporal(access);
    Push(operation);
    return operation.locations[0];
  }

  void EmitStore(int value, int access) {
    const Location held = location(value);
    if (held.kind == Location::Kind::kMemory && held.index == access) return;
    const Spread spread = SpreadOfStore(access);
    const DType dtype = program_.walks[access].dtype;
    const bool in_place = IsInPlace(access, spread);
    const bool is_ready = held.dtype == dtype && held.spread == spread;
    if (!is_ready || dtype == DType::kBool) {
      Operation convert{.spread = spread, .effort = kLightEffort};
      if (is_ready) {  // `x & x` turns any true byte into 1
        convert.locations = {0, value, value};
        convert.kernel = simd::FindOpKernel(Op::kAnd, Form::kBool, {Form::kBool, Form::kBool});
      } else if (held.spread == spread && simd::FindByteKernel(held.dtype, dtype) != nullptr) {
        convert = ByteConversion(value, dtype);
      } else {
        convert.locations = {0, Lanes(value, spread)};
        convert.kernel = simd::FindStoreKernel(dtype);
      }
      if (in_place) {
        AddInPlace(convert, access);
        return;
      }
      value = Add(convert, dtype);
    }
    CrossesRows(access);
    if (in_place && spread == Spread::kPerElement && IsNonTemporal(access)) {
      Push({.kind = Operation::Kind::kNonTemporalStore,
            .spread = spread,
            .locations = {0, value},
            .walk = access,
            .effort = kLightEffort});
    } else {
      Push({Operation::Kind::kScatter, spread, {0, value}, access});
    }
  }

  // The access of a store that instruction `index` can write its result to directly, or -1. Other
  // users then read it from there, which they must not if it is rounded or bypasses the caches.
  int DirectStoreOf(int index, Spread spread) const {
    if (stores_[index] < 0) return -1;
    const Instruction& store = tape_[stores_[index]];
    const bool is_readable =
        store.dtype == LaneTypeFor(store.dtype) && !IsNonTemporal(store.argument);
    return (uses_[index] == 1 || is_readable) && SpreadOfStore(store.argument) == spread &&
                   IsInPlace(store.argument, spread)
               ? store.argument
               : -1;
  }

  bool OperandsFitI32(Op op, const Operation& operation) const {
    for (int i = 0; i < InfoOf(op).arity(); ++i) {
      const Location held = location(operation.locations[i + 1]);
      const bool is_small = held.kind == Location::Kind::kFixed && held.dtype == DType::kI64 &&
                            std::in_range<int32_t>(*static_cast<const int64_t*>(held.fixed));
      if (held.dtype == DType::kI64 && !is_small) return false;
    }
    return true;
  }

  // The narrowest type that holds the result of instruction `index`, or all that its users need, if
  // its operands fit that type too.
  DType NarrowTypeOf(int index, Op op) const {
    if (simd::IsLogicOp(op)) return DType::kBool;
    if (InfoOf(op).result_lane() == Lane::kFloat) return DType::kF32;
    const bool grows = InfoOf(op).has(OpTrait::kMayOverflow) || op == Op::kFloatToI64;
    return !grows || wrapping_uses_[index] == uses_[index] ? DType::kI32 : DType::kI64;
  }

  // How a loop takes its operands, from fastest to always available: as stored, widened to lanes,
  // or widened and broadcast.
  enum class Operands : uint8_t { kAsHeld, kWidened, kSpreadOut };

  Form FormFor(int value, Op op, Spread spread, Operands operands) const {
    const Location held = location(value);
    if (held.spread == spread) {
      const bool is_usable = held.dtype != DType::kBool || simd::IsLogicOp(op);
      return operands == Operands::kAsHeld && is_usable ? FormOf(held.dtype) : Form::kLanes;
    }
    const bool spreads =
        operands == Operands::kSpreadOut || (narrow_ && held.spread == Spread::kPerRow);
    return spreads ? Form::kLanes : Form::kScalar;
  }

  // Whether instruction `index`, which has been emitted, gives only 0 and 1.
  bool IsBool(int index) const {
    return location(values_[index]).dtype == DType::kBool ||
           (tape_[index].kind == Kind::kApply && InfoOf(tape_[index].op).is_predicate());
  }

  int EmitWrap(int value) {
    const Location held = location(value);
    if (held.dtype == DType::kI32 || IsByte(held.dtype)) return value;
    return Add({.spread = held.spread,
                .locations = {0, value},
                .kernel = simd::FindStoreKernel(DType::kI32),
                .effort = kLightEffort},
               DType::kI32);
  }

  // Every byte is exact in every float type, so the three casts are the same.
  int EmitBytesToFloats(int index, int bytes) {
    const int store = DirectStoreOf(index, location(bytes).spread);
    if (store < 0 || !IsFloat(program_.walks[store].dtype)) {
      return Add(ByteConversion(bytes, DType::kF32), DType::kF32);
    }
    return AddInPlace(ByteConversion(bytes, program_.walks[store].dtype), store);
  }

  int EmitKernel(int index) {
    const Instruction& instruction = tape_[index];
    const bool looks_up = instruction.kind == Kind::kLookup;
    Op op = instruction.op;
    const int first = values_[instruction.operands[0]];
    if (op == Op::kWrapToI32) return EmitWrap(first);
    if ((op == Op::kIntToF32 || op == Op::kIntToF16 || op == Op::kIntToBf16) &&
        IsByte(location(first).dtype)) {
      return EmitBytesToFloats(index, first);
    }
    if (op == Op::kFloatToI64 && IsBool(instruction.operands[0])) op = Op::kFloatToI32;
    const int arity = InfoOf(op).arity();
    constexpr int kLookupEffort = 16;
    Operation operation{.effort = looks_up ? kLookupEffort : InfoOf(op).cost + 1};
    if (!looks_up) operation.op = op;
    for (int i = 0; i < arity; ++i) {
      operation.locations[i + 1] = Widened(values_[instruction.operands[i]]);
      operation.spread = std::max(operation.spread, location(operation.locations[i + 1]).spread);
    }
    std::array<Form, 3> forms = {};
    const auto find = [&](Operands operands, Form out) {
      for (int i = 0; i < arity; ++i) {
        forms[i] = FormFor(operation.locations[i + 1], op, operation.spread, operands);
      }
      const bool is_narrow = out == Form::kI32 || std::ranges::count(forms, Form::kI32) > 0;
      if (is_narrow && !OperandsFitI32(op, operation)) return false;
      operation.kernel = looks_up ? simd::FindLookupKernel(instruction.dtype, out, forms[0])
                                  : simd::FindOpKernel(op, out, forms);
      return operation.kernel != nullptr;
    };
    const auto find_for = [&](DType dtype) {
      return find(Operands::kAsHeld, FormOf(dtype)) || find(Operands::kWidened, FormOf(dtype)) ||
             find(Operands::kSpreadOut, FormOf(dtype));
    };
    int store = DirectStoreOf(index, operation.spread);
    DType dtype = NarrowTypeOf(index, op);
    if (store < 0 || !find_for(program_.walks[store].dtype)) {
      store = -1;
      if (!find_for(dtype)) find_for(dtype = LaneTypeFor(dtype));
    }

    for (int i = 0; i < arity; ++i) {
      int& operand = operation.locations[i + 1];
      if (forms[i] == Form::kScalar) operand = Lanes(operand);
      if (forms[i] == Form::kLanes) operand = Lanes(operand, operation.spread);
    }
    if (looks_up) {
      operation.locations[2] = AddLocation(
          {.kind = Location::Kind::kFixed, .fixed = RoundedTable(op, instruction.dtype)});
    }
    return store < 0 ? Add(operation, dtype) : AddInPlace(operation, store);
  }

  const std::span<const Buffer> buffers_;
  const LoopNest& nest_;
  const Recipe& recipe_;
  const Tape& tape_;
  TapeProgram program_;
  const bool narrow_;
  // By instruction: the location of its value, its use count, how many of those uses keep only its
  // low 32 bits, and a store of it or -1.
  std::vector<int> values_;
  std::vector<int> uses_;
  std::vector<int> wrapping_uses_;
  std::vector<int> stores_;
  std::map<std::tuple<int, Spread, DType>, int> conversions_;
};

}  // namespace

int64_t TapeProgram::heap_bytes() const {
  int64_t bytes = HeapBytes(walks) + HeapBytes(buffer_walks) + HeapBytes(locations) +
                  HeapBytes(moving_locations) + HeapBytes(operations) + HeapBytes(results) +
                  HeapBytes(concats) + HeapBytes(prefetches);
  for (const std::vector<int>& parts : concats) bytes += HeapBytes(parts);
  for (const Walk& walk : walks) bytes += walk.rows.heap_bytes() + walk.columns.heap_bytes();
  return bytes;
}

TapeProgram CompileTape(std::span<const Buffer> buffers, const LoopNest& nest,
                        const Recipe& recipe) {
  return Compiler(buffers, nest, recipe).Run();
}

std::vector<int> OutputsOf(const LoopNest& nest) {
  std::vector<int> outputs = nest.InstructionsOf(Kind::kStore);
  for (const int yield : nest.InstructionsOf(Kind::kYield)) outputs.push_back(yield);
  return outputs;
}

}  // namespace halfpipe::cpu
