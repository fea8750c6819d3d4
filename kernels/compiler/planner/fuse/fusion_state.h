// What fusion keeps while it works: the groups so far, the buffers, and what each node's users
// need.
#pragma once

#include <deque>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/compiler/plan/plan.h"
#include "kernels/compiler/planner/fuse/group.h"
#include "kernels/compiler/planner/step_template.h"

namespace halfpipe {

inline constexpr int64_t kNanosecondsPerUse = 500;

// A term that refers to a node and is still open; see Group::Term.
struct Use {
  int group = 0;
  int term = 0;
};

// What a node's users need from it: terms to define, and memory to fill. It is collected as the
// users are visited, and met when the node itself is.
struct Demand {
  std::vector<Use> uses;
  // Where the node's elements must be written, as layouts over the node's shape.
  std::vector<SymAccess> stores;
  BufferId buffer = kNoBuffer;  // the node's own buffer, dense and row-major
  // The highest-numbered group that reads any of that memory. The writer's number must be higher.
  int reader = -1;
  // For a kTopIndices: the buffer of the kTopValues that the same step must write, if any.
  BufferId top_values = kNoBuffer;
  // Node::position of the concat or view that asked for a store, and so for any copy that it takes.
  int32_t store_position = kNoPosition;
  bool is_output = false;
  int64_t bytes = 0;  // charged to the meter for the two vectors
};

class FusionState {
 public:
  // `plan` has the graph's bindings and literals. Check the meter before using the result.
  FusionState(const Nodes& nodes, Plan& plan, CompileMeter& meter);

  // Charges the meter. Loops over a node's uses or parts, which may be long, stop early if this
  // returns false, and Fuse() then reports the meter's error.
  bool Proceed(int64_t nanoseconds = kNanosecondsPerUse) { return meter_.Spend(nanoseconds).ok(); }

  CompileMeter& meter() const { return meter_; }
  const Nodes& nodes() const { return nodes_; }
  Demand& demand(NodeId id) { return demands_[id]; }
  // Frees a demand that has been met.
  void Forget(NodeId id);
  void AddStore(NodeId id, SymAccess store);

  int group_count() const { return static_cast<int>(groups_.size()); }
  Group& group(int index) { return groups_[index]; }
  int AddGroup(const SymShape& shape);
  Group::Term& TermOf(Use use) { return groups_[use.group].term(use.term); }
  // Returns the group's term for a node under `layout`. A new term becomes one of the node's uses.
  int Require(int group, NodeId id, const SymLayout& layout);

  DType TypeOf(BufferId buffer) const { return plan_.buffers[buffer].dtype; }
  BufferId AddBuffer(Buffer::Role role, int index, DType dtype, SymInt elements);
  // Returns the node's own buffer, and notes that group `reader` reads it. The first call for a
  // computed node adds the store that materializes it.
  BufferId BufferOf(NodeId id, int reader = -1);
  // How many loads, operands and outputs have asked BufferOf() for a computed buffer.
  int ReadersOf(BufferId buffer) const { return readers_[buffer]; }
  // The buffer of a gather's table or of a part of an operand. A constant becomes a literal of one
  // element, and the source's strides then become 0.
  BufferId ReadFromMemory(Source& source, int group);
  // The same for all parts.
  void ReadFromMemory(Operand& operand, int group);

  // Ends the fusion. The steps' memory stays charged to the meter.
  absl::StatusOr<std::vector<StepTemplate>> TakeSteps();

 private:
  // Appends to `list`, which is a member of `demand`, and charges for the memory.
  template <typename T>
  void AddTo(Demand& demand, std::vector<T>& list, T element);

  const Nodes& nodes_;
  Plan& plan_;
  CompileMeter& meter_;
  MemoryCharge charge_;  // for the memory that is freed with the state
  std::vector<Demand> demands_;
  std::vector<int> readers_;  // by buffer
  std::deque<Group> groups_;
};

}  // namespace halfpipe
