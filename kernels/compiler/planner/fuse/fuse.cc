// Producer/consumer fusion. Nodes are visited from the outputs back, so all of a node's users are
// already in a Group when the node is reached. The node is then rematerialized in each user if it
// is cheap, or else computed inside the first user to run, or else given a new group that stores
// it.
//
// Groups are numbered as they are created, so consumers come before producers. A group reads only
// what groups with higher numbers write, which rules out cycles.
#include "kernels/compiler/planner/fuse/fuse.h"

#include <algorithm>
#include <span>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/compiler/planner/fuse/define.h"
#include "kernels/compiler/planner/fuse/factors.h"
#include "kernels/compiler/planner/fuse/fusion_state.h"
#include "kernels/compiler/planner/fuse/inline_parts.h"
#include "kernels/compiler/planner/fuse/recompute.h"
#include "kernels/compiler/planner/fuse/traits.h"
#include "kernels/compiler/planner/fuse/writers.h"

namespace halfpipe {
namespace {

// Whether to load a part of a concat from `source`, of which it is a view. A source that is not in
// memory is then computed whole, where a step of the part's own would compute only the slice. A
// concat is refused, since its own parts would be loaded unchecked.
bool IsWorthStoringFor(const Node& source, const Node& part) {
  // A small source may hold many parts, as one product for queries, keys and values does.
  constexpr int64_t kSmallSource = 1 << 16;
  constexpr int64_t kMostPartsInSmallSource = 32;
  if (IsInMemory(source)) return true;
  if (source.kind == NodeKind::kConcat) return false;
  const SymInt stored = source.type.elements();
  const SymInt read = part.type.elements();
  return stored / 2 <= read || (stored <= kSmallSource && stored / kMostPartsInSmallSource <= read);
}

class Fuser {
 public:
  Fuser(const Nodes& nodes, std::vector<NodeTraits> traits, const Tactics& tactics, Plan& plan,
        CompileMeter& meter)
      : nodes_(nodes),
        traits_(std::move(traits)),
        tactics_(tactics),
        plan_(plan),
        meter_(meter),
        charge_(meter),
        state_(nodes, plan, meter) {}

  absl::StatusOr<std::vector<StepTemplate>> Run(std::span<const Graph::Output> outputs) {
    for (const Graph::Output& output : outputs) {
      HP_RETURN_IF_ERROR(meter_.Spend(kNanosecondsPerUse));
      AddOutput(output);
    }
    for (auto id = static_cast<NodeId>(nodes_.size()); id-- > 0;) {
      HP_RETURN_IF_ERROR(meter_.Spend(kNanosecondsPerUse));
      Prefetch(nodes_, id - kPrefetchDistance);
      Visit(id);
      HP_RETURN_IF_ERROR(status_);
      state_.Forget(id);
    }
    InlineParts(state_, tactics_);
    return state_.TakeSteps();
  }

 private:
  void AddOutput(const Graph::Output& output) {
    const Node& node = nodes_[output.node];
    const NodeId id = IsReshape(node, nodes_) ? node.operands[0] : output.node;
    const BufferId buffer = state_.BufferOf(id);
    plan_.buffers[buffer].is_output = true;
    state_.demand(id).is_output = true;
    meter_.Hold(kGrowingBytes<Plan::Output> + std::ssize(output.name) + kAllocationOverhead);
    const SymType& type = output.prefix ? output.prefix->whole : node.type;
    Plan::Output& added = plan_.outputs.emplace_back(Plan::Output{
        output.name, {type.dtype, WithPlaceholders(type.shape)}, buffer, output.is_cast});
    if (!output.prefix) return;
    added.prefix = output.prefix->binding;
    added.prefix_elements = output.prefix->elements.ValueOrPlaceholder();
    added.patch = output.patch;
  }

  int AddGroup(const SymShape& shape) {
    charge_.Add(kGrowingBytes<NodeId> + kGrowingBytes<Origin>);
    group_anchors_.push_back(kNoNode);
    reduced_origins_.emplace_back();
    return state_.AddGroup(shape);
  }

  // Adds an open term that covers the whole node to a group of the node's shape.
  Use Root(NodeId id, int index) {
    const SymShape& shape = nodes_[id].type.shape;
    Group& group = state_.group(index);
    return {index, group.TermFor(id, group.Squeeze(shape, DenseLayout(shape))).first};
  }

  // Computes the node inside a group that uses it, if that has room.
  bool TryDefine(NodeId id, Use use) {
    const Node& node = nodes_[id];
    const bool ends_soon = node.operands.empty() || (node.kind == NodeKind::kView &&
                                                     nodes_[node.operands[0]].operands.empty());
    return (ends_soon || state_.group(use.group).has_room()) && TryDefineEvenIfFull(id, use);
  }

  // The group was chosen for having the node's shape and room, which the root and its stores may
  // since have used up. A root left undefined would store zeros, so that fails the compile.
  void DefineRoot(NodeId id, Use root) {
    if (!TryDefineEvenIfFull(id, root)) {
      status_ = absl::InternalError("the planner could not compute a value in its own kernel");
    }
  }

  bool TryDefineEvenIfFull(NodeId id, Use use) {
    if (!halfpipe::TryDefine(state_, id, use, tactics_)) return false;
    if (nodes_[id].kind == NodeKind::kReduce) {
      reduced_origins_[use.group] = traits_[nodes_[id].operands[0]].origin;
    }
    return true;
  }

  void Visit(NodeId id) {
    const Node& node = nodes_[id];
    Demand& demand = state_.demand(id);
    if (demand.uses.empty() && demand.stores.empty() && demand.top_values == kNoBuffer) return;
    const bool adds_segments = node.kind == NodeKind::kReduce && node.constant != 0;
    if (IsInMemory(node) || node.kind == NodeKind::kTopValues || WritesItself(node) ||
        adds_segments) {
      CopyToOtherStores(id);
      LoadAllUses(id);
      if (node.kind == NodeKind::kTopValues)
        state_.demand(node.operands[0]).top_values = demand.buffer;
      if (WritesItself(node)) SetUpWriter(state_, id, AddGroup(IndexSpaceOf(nodes_, node)));
      if (adds_segments) AddSegmentSum(id);
      return;
    }
    if (node.operands.empty() || node.kind == NodeKind::kView || traits_[id].worth_repeating() ||
        (demand.stores.empty() && (IsWorthLoading(nodes_, id, tactics_) || FeedsOneMap(id) ||
                                   ShouldRecompute(state_, id, traits_[id], tactics_)))) {
      std::erase_if(demand.uses, [&](Use use) {
        return state_.Proceed() && !ShouldHoist(state_, id, traits_[id], use, tactics_) &&
               TryDefine(id, use);
      });
      if (demand.uses.empty() && demand.stores.empty()) return;
    }
    // Stores are pushed down through concats and views. Beyond this many, the node is stored once
    // and copied from there, so that a long chain does not accumulate them.
    constexpr size_t kMaxStores = 3;
    if (demand.stores.size() > kMaxStores) CopyToOtherStores(id);
    if (node.kind != NodeKind::kConcat && TryJoinUser(id)) return;
    LoadAllUses(id);
    if (node.kind == NodeKind::kConcat) {
      StoreParts(id);
    } else if (node.kind != NodeKind::kView || !TryStoreOperand(id)) {
      Compute(id);
    }
  }

  // Whether the node is a concat that one map reads once, along its rows, and whose parts would
  // each take a step to store. An epilogue takes none, since its step writes straight into the
  // concat.
  bool FeedsOneMap(NodeId id) {
    // A part with a longer stride is transposed faster by a step of its own.
    constexpr int64_t kLongestStride = 4;
    const Node& node = nodes_[id];
    const std::vector<Use>& uses = state_.demand(id).uses;
    if (node.kind != NodeKind::kConcat || uses.size() != 1) return false;
    const Group& group = state_.group(uses[0].group);
    const SymLayout& layout = state_.TermOf(uses[0]).layout;
    const auto is_worth_loading = [&](NodeId part) {
      if (traits_[part].is_epilogue) return false;
      const SymShape& shape = nodes_[part].type.shape;
      const SymInt run = ElementCount(SymShape(shape.begin() + node.index, shape.end()));
      if (!IsWorthCutting(group, run, tactics_)) return false;
      const Source source = SourceOf(nodes_, part);
      return Abs(source.layout.strides.back()) <= kLongestStride &&
             IsWorthStoringFor(nodes_[source.node], nodes_[part]);
    };
    return group.is<Group::Map>() && node.operands.size() <= kMaxParts &&
           std::ranges::all_of(node.operands, is_worth_loading) &&
           group.CanStore(layout, node.type.elements()) && Abs(layout.strides.back()) == 1;
  }

  void Load(NodeId id, Use use) {
    const BufferId buffer = state_.BufferOf(id, use.group);
    const DType dtype = state_.TypeOf(buffer);
    Group::Term& term = state_.TermOf(use);
    term.instruction = {.kind = Instruction::Kind::kLoad, .dtype = dtype, .lane = LaneOf(dtype)};
    term.access = {buffer, term.layout};
    term.position = nodes_[id].position;
  }

  void LoadAllUses(NodeId id) {
    for (const Use use : std::exchange(state_.demand(id).uses, {})) {
      if (!state_.Proceed()) continue;
      Load(id, use);
      if (IsInMemory(nodes_[id]) && ShouldPack(state_, use, tactics_)) Pack(use);
    }
  }

  // Makes a load that moves only along the last axis read a contiguous copy, which a new group
  // makes.
  void Pack(Use use) {
    Group::Term& load = state_.TermOf(use);
    const SymShape shape = {state_.group(use.group).shape().back()};
    const SymLayout strided{load.layout.offset, {load.layout.strides.back()}};
    const int index = AddGroup(shape);
    const Use copy{index, state_.group(index).TermFor(load.node, strided).first};
    Load(load.node, copy);
    load.access.buffer =
        state_.AddBuffer(Buffer::Role::kComputed, 0, load.instruction.dtype, shape[0]);
    load.access.layout.offset = 0;
    load.access.layout.strides.back() = 1;
    state_.group(index).AddStore(copy.term, {load.access.buffer, DenseLayout(shape)});
  }

  // Turns each store to another buffer into a copy step, so the node writes only its own buffer.
  void CopyToOtherStores(NodeId id) {
    const BufferId own = state_.BufferOf(id);
    std::vector<SymAccess>& stores = state_.demand(id).stores;
    const SymShape& shape = nodes_[id].type.shape;
    for (const SymAccess& store : stores) {
      if (store.buffer == own || !state_.Proceed(4 * kNanosecondsPerUse)) continue;
      const Use root = Root(id, AddGroup(shape));
      Load(id, root);
      const int32_t asker = state_.demand(id).store_position;
      if (asker != kNoPosition) state_.TermOf(root).position = asker;
      Group& group = state_.group(root.group);
      group.AddStore(root.term, {store.buffer, group.Squeeze(shape, store.layout)});
    }
    std::erase_if(stores, [&](const SymAccess& store) { return store.buffer != own; });
  }

  void PassStore(NodeId from, NodeId to, SymAccess store) {
    state_.AddStore(to, std::move(store));
    state_.demand(to).store_position = nodes_[from].position;
    state_.demand(to).reader = std::max(state_.demand(to).reader, state_.demand(from).reader);
  }

  // A concat that is stored has no kernel: each part is written straight into its slice of the
  // destination.
  void StoreParts(NodeId id) {
    const int axis = nodes_[id].index;
    for (SymAccess store : state_.demand(id).stores) {
      for (const NodeId part : nodes_[id].operands) {
        if (!state_.Proceed()) return;
        const SymInt size = nodes_[part].type.shape[axis];
        SymAccess share = store;
        if (size == 1) share.layout.strides[axis] = 0;
        PassStore(id, part, std::move(share));
        store.layout.offset += size * store.layout.strides[axis];
      }
    }
  }

  // For a view that permutes the result of a product or reduction: pushes the view's stores down to
  // its operand, which then writes in the permuted order and saves a copy.
  bool TryStoreOperand(NodeId id) {
    const NodeId operand = nodes_[id].operands[0];
    const NodeTraits& traits = traits_[operand];
    if (traits.anchor == kNoNode) return false;
    // A reduction down the columns should write only its statistics. A map can then compute the
    // elements again, in the order of memory. Those of very short columns would outweigh the
    // elements.
    constexpr int64_t kLeastColumn = 32;
    if (traits.origin.is_transposed && !traits_[id].origin.is_transposed &&
        IsLargeAndLight(nodes_[operand], traits, tactics_) &&
        nodes_[traits.anchor].type.elements() * kLeastColumn <= nodes_[operand].type.elements()) {
      return false;
    }
    std::vector<SymAccess> stores = state_.demand(id).stores;
    for (SymAccess& store : stores) {
      std::optional<SymLayout> layout =
          ThroughInverse(nodes_[id], nodes_[operand].type.shape, store.layout);
      if (!layout) return false;
      store.layout = *std::move(layout);
    }
    for (SymAccess& store : stores) PassStore(id, operand, std::move(store));
    return true;
  }

  // Computes the node in the first of its users to run, which also stores it for the others.
  bool TryJoinUser(NodeId id) {
    Demand& demand = state_.demand(id);
    if (demand.uses.empty()) return false;
    const Use host = std::ranges::max(demand.uses, {}, &Use::group);
    if (demand.reader >= host.group ||
        std::ranges::count(demand.uses, host.group, &Use::group) > 1) {
      return false;
    }
    Group& group = state_.group(host.group);
    if (group.row_rank() > 0 && PicksFromLargeResult(nodes_[id])) return false;
    const SymType& type = nodes_[id].type;
    const auto seen = [&](const SymLayout& layout) {
      return Compose(group.shape(), state_.TermOf(host).layout, type.shape, layout);
    };
    if (demand.uses.size() > 1 || !demand.stores.empty()) {
      const auto is_seen = [&](const SymAccess& store) { return seen(store.layout).has_value(); };
      if (!group.CanStore(state_.TermOf(host).layout, type.elements())) return false;
      if (!std::ranges::all_of(demand.stores, is_seen)) return false;
    } else if ((traits_[id].worth_storing() && Repeats(id, host)) ||
               ShouldHoist(state_, id, traits_[id], host, tactics_)) {
      return false;
    }
    // A broadcast whose strides the host cannot follow would be stored in place of this node.
    const auto follows = [&](NodeId operand) {
      return nodes_[operand].kind != NodeKind::kView || traits_[operand].origin.source != kNoNode ||
             seen(nodes_[operand].layout).has_value();
    };
    if (IsElementwise(nodes_[id]) && !std::ranges::all_of(nodes_[id].operands, follows)) {
      return false;
    }
    if (!TryDefine(id, host)) return false;
    std::erase_if(demand.uses, [&](Use use) { return use.group == host.group; });
    LoadAllUses(id);
    for (const SymAccess& store : demand.stores) {
      group.AddStore(host.term, {store.buffer, seen(store.layout).value_or(SymLayout())});
    }
    return true;
  }

  // Whether the node gathers a few elements from the large result of a product or reduction. Fused
  // into a reduction, such a gather would lose the rows that it shares with its table, and the
  // table would have to be held whole instead of passing band by band.
  bool PicksFromLargeResult(const Node& node) const {
    if (node.kind != NodeKind::kGather || traits_[node.operands[0]].anchor == kNoNode) return false;
    return nodes_[node.operands[0]].type.elements() >= Max(1 << 20, 16 * node.type.elements());
  }

  // Whether a large group would compute each element of the term many times.
  bool Repeats(NodeId id, Use use) {
    constexpr int64_t kLarge = 1 << 14;
    // A lookup in a key set costs far more than storing and loading its one byte.
    const int64_t least_repeats = nodes_[id].kind == NodeKind::kContains ? 2 : 4;
    const Group& group = state_.group(use.group);
    const SymShape& strides = state_.TermOf(use).layout.strides;
    SymInt repeats = 1;
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      if (strides[axis] == 0) repeats *= group.shape()[axis];
    }
    const SymInt elements = ElementCount(group.shape());
    return repeats >= least_repeats &&
           !group.CanStore(state_.TermOf(use).layout, elements / repeats) && elements >= kLarge;
  }

  // Makes the node the root of a group that stores it.
  void Compute(NodeId id) {
    const bool transposes = IsBestTransposed(id);
    const auto oriented = [&](SymShape items) {
      if (transposes) std::swap(items.rbegin()[0], items.rbegin()[1]);
      return items;
    };
    const SymShape shape = oriented(nodes_[id].type.shape);
    const int sibling = transposes ? -1 : FindSibling(id);
    const int index = sibling >= 0 ? sibling : AddGroup(shape);
    group_anchors_[index] = std::max(group_anchors_[index], traits_[id].anchor);
    Group& group = state_.group(index);
    const auto in_group = [&](const SymLayout& layout) {
      return group.Squeeze(shape, {layout.offset, oriented(layout.strides)});
    };
    const Use root{index, group.TermFor(id, in_group(DenseLayout(nodes_[id].type.shape))).first};
    for (const SymAccess& store : state_.demand(id).stores) {
      group.AddStore(root.term, {store.buffer, in_group(store.layout)});
    }
    DefineRoot(id, root);
  }

  // Whether the node is a product whose right operand is tall, or that product's epilogue.
  bool IsBestTransposed(NodeId id) const {
    if (!traits_[id].is_epilogue) return false;
    const Node& anchor = nodes_[traits_[id].anchor];
    return anchor.kind == NodeKind::kProduct && IsTallOperand(nodes_, anchor, 1, tactics_) &&
           anchor.type.shape == nodes_[id].type.shape;
  }

  // Horizontal fusion: a recent group that can compute this output or reduction in the same pass
  // over memory, or -1.
  int FindSibling(NodeId id) {
    constexpr int kRecentGroups = 8;
    const Node& node = nodes_[id];
    const bool reduces = node.kind == NodeKind::kReduce;
    if (!reduces && (IsReceived(node) || !state_.demand(id).is_output)) return -1;
    const SymShape shape = WithoutUnitAxes(node.type.shape);
    const int youngest = state_.group_count() - 1;
    for (int index = youngest; index > std::max(state_.demand(id).reader, youngest - kRecentGroups);
         --index) {
      const Group& group = state_.group(index);
      if (!group.has_room() || !group.takes_stores()) continue;
      if (reduces ? ReducesSameRows(index, node)
                  : group.shape() == shape &&
                        CanShareKernel(traits_[id].anchor, group_anchors_[index])) {
        return index;
      }
    }
    return -1;
  }

  bool ReducesSameRows(int index, const Node& reduce) {
    const Group& group = state_.group(index);
    const Origin& origin = traits_[reduce.operands[0]].origin;
    if (origin.source == kNoNode || origin.source != reduced_origins_[index].source ||
        origin.is_transposed != reduced_origins_[index].is_transposed) {
      return false;
    }
    return group.shape() == WithoutUnitAxes(nodes_[reduce.operands[0]].type.shape) &&
           group.shape().size() == WithoutUnitAxes(reduce.type.shape).size() + group.row_rank();
  }

  bool CanShareKernel(NodeId a, NodeId b) const {
    return a == b || a == kNoNode || b == kNoNode ||
           (nodes_[a].kind == NodeKind::kReduce && nodes_[b].kind == NodeKind::kReduce);
  }

  void AddSegmentSum(NodeId id) {
    const SymShape& shape = nodes_[id].type.shape;
    const Use root = Root(id, AddGroup(shape));
    Group& group = state_.group(root.group);
    group.AddStore(root.term, {state_.BufferOf(id), group.Squeeze(shape, DenseLayout(shape))});
    DefineRoot(id, root);
    if (!status_.ok()) return;
    group.SetSegmentSum();
    std::vector<Use>& uses = state_.demand(nodes_[id].operands[0]).uses;
    Load(nodes_[id].operands[0], uses.back());
    uses.pop_back();
  }

  const Nodes& nodes_;
  const std::vector<NodeTraits> traits_;
  const Tactics& tactics_;
  Plan& plan_;
  CompileMeter& meter_;
  MemoryCharge charge_;  // for the memory that is freed with the fuser
  FusionState state_;
  absl::Status status_;
  // By group.
  std::vector<NodeId> group_anchors_;
  std::vector<Origin> reduced_origins_;  // of the operand of its latest reduction
};

}  // namespace

absl::StatusOr<std::vector<StepTemplate>> Fuse(const Graph& graph, const Tactics& tactics,
                                               Plan& plan, CompileMeter& meter) {
  MemoryCharge traits_charge(meter);
  HP_ASSIGN_OR_RETURN(std::vector<NodeTraits> traits, TraitsOf(graph.nodes, traits_charge));
  return Fuser(graph.nodes, std::move(traits), tactics, plan, meter).Run(graph.outputs);
}

}  // namespace halfpipe
