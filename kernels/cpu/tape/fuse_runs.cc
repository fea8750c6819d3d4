#include "kernels/cpu/tape/fuse_runs.h"

#include <algorithm>
#include <span>
#include <vector>

namespace halfpipe::cpu {
namespace {

using simd::Form;
using simd::Run;

class Fuser {
 public:
  explicit Fuser(TapeProgram& program)
      : program_(program),
        readers_(program.locations.size(), 0),
        writers_(program.locations.size(), nullptr) {}

  void FuseAll() {
    for (Operation& operation : program_.operations) {
      writers_[operation.locations[0]] = &operation;
      CountReads(operation, readers_);
    }
    for (const int result : program_.results) ++readers_[result];
    if (program_.run_kernel != nullptr) SkipWidenings();
    for (Operation& operation : program_.operations) {
      if (operation.kind == Operation::Kind::kReduce) JoinToReduction(operation);
      if (program_.run_kernel == nullptr || !IsLink(operation)) continue;
      const bool joined =
          JoinToRun(operation, 1) || JoinToRun(operation, 2) || JoinToRun(operation, 3);
      if (!joined && operation.kernel == nullptr) operation = AsRun(operation);
    }
    std::erase_if(program_.operations, [](const Operation& operation) {
      return operation.kind == Operation::Kind::kRun && operation.locations[0] == 0;
    });
  }

 private:
  // A square reads its operand once.
  static void CountReads(const Operation& operation, std::vector<int>& readers) {
    for (const int position : {1, 2, 3}) {
      if (position != 2 || !IsSquare(operation)) ++readers[operation.locations[position]];
    }
  }

  // Whether the operation is a kKernel that a run can do: one of its operations, or a conversion.
  bool IsLink(const Operation& operation) const {
    if (operation.kind != Operation::Kind::kKernel || operation.spread != Spread::kPerElement ||
        operation.is_hoisted)
      return false;
    const auto holds_floats = [&](int location) {
      return IsFloat(program_.locations[location].dtype);
    };
    if (!std::ranges::all_of(operation.locations, holds_floats)) return false;
    if (!operation.op) return operation.locations[2] == 0;
    return simd::CanJoinRun(*operation.op) &&
           (!IsSquare(operation) || operation.op == Op::kMultiply);
  }
  static bool IsSquare(const Operation& operation) {
    return operation.locations[1] == operation.locations[2];
  }

  Form FormOf(int index) const {
    const Location& location = program_.locations[index];
    return location.spread < Spread::kPerElement ? Form::kScalar : simd::FormOf(location.dtype);
  }

  // The link or run that writes `index`, if that is a register of lanes with a single reader.
  Operation* SoleSourceOf(int index) const {
    const Location& location = program_.locations[index];
    if (location.kind != Location::Kind::kRegister || location.dtype != DType::kF32 ||
        readers_[index] != 1)
      return nullptr;
    Operation* writer = writers_[index];
    return writer->kind == Operation::Kind::kRun || IsLink(*writer) ? writer : nullptr;
  }

  // Marks an operation as dead, and gives up its register.
  void Remove(Operation& operation) const {
    program_.locations[operation.locations[0]].kind = Location::Kind::kFixed;
    operation = {.kind = Operation::Kind::kRun};
  }

  // A run reads 16-bit floats where they are. So a widening that only links read can go, and each
  // of those then needs a run in place of its kernel.
  void SkipWidenings() {
    std::vector<int> link_readers(readers_.size(), 0);
    for (const Operation& operation : program_.operations) {
      if (IsLink(operation) && operation.op) CountReads(operation, link_readers);
    }
    std::vector<int> sources(readers_.size(), 0);
    for (Operation& operation : program_.operations) {
      for (int& operand : std::span(operation.locations).subspan(1)) {
        if (sources[operand] == 0) continue;
        operand = sources[operand];
        operation.kernel = nullptr;
      }
      const int result = operation.locations[0];
      if (IsLink(operation) && !operation.op &&
          IsHalf(program_.locations[operation.locations[1]].dtype) &&
          program_.locations[result].kind == Location::Kind::kRegister &&
          link_readers[result] == readers_[result]) {
        sources[result] = operation.locations[1];
        Remove(operation);
      }
    }
  }

  // Makes `link` the last of `run`, whose value is its operand number `position`. Returns false if
  // there is no room.
  bool Append(Operation& run, const Operation& link, int position) const {
    if (link.op) {
      if (run.run.length == Run::kMostLinks) return false;
      Run::Link& added = run.run.links[run.run.length++];
      added = {*link.op, IsSquare(link) ? Run::Link::Side::kBoth
                                        : static_cast<Run::Link::Side>(position - 1)};
      Form* form = added.forms.data();
      for (int other = 1; other <= InfoOf(*link.op).arity() && !IsSquare(link); ++other) {
        if (other == position) continue;
        const auto free = std::ranges::find(run.locations.begin() + 1, run.locations.end(), 0);
        if (free == run.locations.end()) return false;
        *free = link.locations[other];
        *form++ = FormOf(*free);
      }
    }
    run.locations[0] = link.locations[0];
    run.run.out = FormOf(link.locations[0]);
    run.non_temporal = link.non_temporal;
    run.effort += link.effort;
    return true;
  }

  Operation AsRun(const Operation& link) const {
    if (link.kind == Operation::Kind::kRun) return link;
    const int position = FormOf(link.locations[1]) == Form::kScalar ? 2 : 1;
    Operation run{.kind = Operation::Kind::kRun,
                  .spread = link.spread,
                  .locations = {0, link.locations[position]},
                  .run = {.first = FormOf(link.locations[position])}};
    Append(run, link, position);
    return run;
  }

  // The source moves down to the link's place. Every location is written once, so that is safe.
  bool JoinToRun(Operation& link, int position) const {
    Operation* source = SoleSourceOf(link.locations[position]);
    if (source == nullptr) return false;
    Operation run = AsRun(*source);
    if (!Append(run, link, position)) return false;
    link = run;
    Remove(*source);
    return true;
  }

  void JoinToReduction(Operation& reduction) const {
    Operation* source = SoleSourceOf(reduction.locations[1]);
    if (source == nullptr || source->kind == Operation::Kind::kRun || !source->op ||
        (source->locations[2] != 0 && !IsSquare(*source)))
      return;
    const simd::ReduceKernel kernel =
        simd::FindReduceKernel(*reduction.op, FormOf(source->locations[1]), *source->op);
    if (kernel == nullptr) return;
    reduction.reduce = kernel;
    reduction.locations[1] = source->locations[1];
    Remove(*source);
  }

  TapeProgram& program_;
  // By location.
  std::vector<int> readers_;
  std::vector<Operation*> writers_;
};

}  // namespace

void LendGatheredRows(TapeProgram& program) {
  if (!program.caller_accumulates || program.operations.empty() || program.results.size() > 1)
    return;
  Operation& last = program.operations.back();
  if (last.kind != Operation::Kind::kGather || last.locations[0] != program.results[0]) return;
  last.lends_rows = true;
  last.effort = 0;
}

void FuseRuns(TapeProgram& program) {
  if (program.operations.size() < 2) return;
  program.run_kernel = simd::FindRunKernel();
  Fuser(program).FuseAll();
}

}  // namespace halfpipe::cpu
