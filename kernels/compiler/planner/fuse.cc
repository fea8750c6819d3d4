// Producer/consumer fusion. Nodes are visited from the outputs back, so all of a node's users are
// already in a Group when the node is reached. The node is then rematerialized in each user if it
// is cheap, or else computed inside the first user to run, or else given a new group that stores
// it.
//
// Groups are numbered as they are created, so consumers come before producers. A group reads only
// what groups with higher numbers write, which rules out cycles.
#include "kernels/compiler/planner/fuse.h"

#include <algorithm>
#include <deque>
#include <span>
#include <utility>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/planner/factors.h"
#include "kernels/compiler/planner/group.h"
#include "kernels/compiler/planner/traits.h"

namespace halfpipe {
namespace {

using Kind = Instruction::Kind;

constexpr int64_t kNanosecondsPerDemand = 50;
constexpr int64_t kNanosecondsPerUse = 500;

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
  std::vector<Access> stores;
  BufferId buffer = kNoBuffer;  // the node's own buffer, dense and row-major
  // The highest-numbered group that reads any of that memory. The writer's number must be higher.
  int reader = -1;
  // For a kTopIndices: the buffer of the kTopValues that the same step must write, if any.
  BufferId top_values = kNoBuffer;
  bool is_output = false;
  int64_t bytes = 0;  // charged to the meter for the two vectors
};

absl::string_view LabelOf(const Node& node) {
  if (!node.origin.empty()) return node.origin;
  if (node.kind == NodeKind::kGather) return "gather";
  if (node.kind != NodeKind::kReduce) return InfoOf(node.op).name;
  return node.op == Op::kAdd || node.op == Op::kIntAdd ? "sum" : InfoOf(node.op).name;
}

Shape RowShapeOf(const Node& reduce, const Node& operand) {
  const Shape& shape = operand.type.shape;
  return WithoutUnitAxes(Shape(shape.end() - reduce.index, shape.end()));
}

class Fuser {
 public:
  Fuser(const Nodes& nodes, std::vector<NodeTraits> traits, Plan& plan, CompileMeter& meter)
      : nodes_(nodes), plan_(plan), meter_(meter), charge_(meter), traits_(std::move(traits)) {}

  absl::StatusOr<std::vector<Step>> Run(std::span<const Graph::Output> outputs) {
    charge_.Add(std::ssize(nodes_) * kBytes<Demand>);
    HP_RETURN_IF_ERROR(meter_.Spend(0));
    demands_.reserve(nodes_.size());
    while (demands_.size() < nodes_.size() && Proceed(kNanosecondsPerDemand))
      demands_.emplace_back();
    for (const Binding& binding : plan_.bindings) {
      HP_RETURN_IF_ERROR(meter_.Spend(kNanosecondsPerDemand));
      AddBuffer(Buffer::Role::kBinding, static_cast<int>(plan_.buffers.size()), binding.type);
    }
    for (const Graph::Output& output : outputs) {
      HP_RETURN_IF_ERROR(meter_.Spend(kNanosecondsPerUse));
      AddOutput(output);
    }
    for (auto id = static_cast<NodeId>(nodes_.size()); id-- > 0;) {
      HP_RETURN_IF_ERROR(meter_.Spend(kNanosecondsPerUse));
      Visit(id);
      charge_.Add(-demands_[id].bytes);
      demands_[id] = {};
    }
    return TakeSteps();
  }

 private:
  // Charges the meter. Loops over a node's uses or parts, which may be long, stop early if this
  // returns false, and Run() then reports the meter's error.
  bool Proceed(int64_t nanoseconds = kNanosecondsPerUse) { return meter_.Spend(nanoseconds).ok(); }

  absl::StatusOr<std::vector<Step>> TakeSteps() {
    meter_.Hold(std::ssize(groups_) * kBytes<Step>);
    HP_RETURN_IF_ERROR(meter_.Spend(0));
    std::vector<Step> steps;
    steps.reserve(groups_.size());
    for (; !groups_.empty(); groups_.pop_back()) {
      const Step& step = steps.emplace_back(groups_.back().ToStep(plan_.buffers));
      meter_.Hold(step.heap_bytes());
      HP_RETURN_IF_ERROR(meter_.Spend(std::ssize(step.tape) * kNanosecondsPerUse));
    }
    return steps;
  }

  // Appends to `list`, which is a member of `demand`, and charges for the memory.
  template <typename T>
  void AddTo(Demand& demand, std::vector<T>& list, T element) {
    const int64_t bytes = list.empty() ? kBytes<T> + kAllocationOverhead : kGrowingBytes<T>;
    demand.bytes += bytes;
    charge_.Add(bytes);
    list.push_back(std::move(element));
  }

  BufferId AddBuffer(Buffer::Role role, int index, const TensorType& type) {
    meter_.Hold(kGrowingBytes<Buffer>);
    plan_.buffers.push_back(
        {.role = role, .index = index, .dtype = type.dtype, .elements = type.elements()});
    return static_cast<BufferId>(plan_.buffers.size()) - 1;
  }

  void AddOutput(const Graph::Output& output) {
    NodeId id = output.node;
    const Node& node = nodes_[id];
    if (node.kind == NodeKind::kView && IsDense(node.type.shape, node.layout) &&
        nodes_[node.operands[0]].type.elements() == node.type.elements()) {
      id = node.operands[0];
    }
    const BufferId buffer = BufferOf(id);
    plan_.buffers[buffer].is_output = true;
    demands_[id].is_output = true;
    meter_.Hold(kGrowingBytes<Plan::Output> + std::ssize(output.name) + kAllocationOverhead);
    plan_.outputs.push_back({output.name, node.type, buffer, output.is_cast});
  }

  // Returns the node's own buffer, and notes that group `reader` reads it. The first call for a
  // computed node adds the store that materializes it.
  BufferId BufferOf(NodeId id, int reader = -1) {
    const Node& node = nodes_[id];
    Demand& demand = demands_[id];
    demand.reader = std::max(demand.reader, reader);
    if (demand.buffer != kNoBuffer) return demand.buffer;
    if (node.kind == NodeKind::kBinding) return demand.buffer = node.index;
    if (node.kind == NodeKind::kLiteral) {
      return demand.buffer = AddBuffer(Buffer::Role::kLiteral, node.index, node.type);
    }
    demand.buffer = AddBuffer(Buffer::Role::kComputed, 0,
                              {node.exact ? node.type.dtype : DType::kF32, node.type.shape});
    if (node.type.elements() > 0) {
      AddTo(demand, demand.stores, {demand.buffer, DenseLayout(node.type.shape)});
    }
    return demand.buffer;
  }

  // Points `access` at a gather's table or a product's operand, which must be in memory.
  // `other_stride` is the stride of the gathered axis or of K. A constant becomes a literal of one
  // element, with all strides 0.
  void ReadFromMemory(NodeId id, int group, Access& access, int64_t& other_stride) {
    const Node& node = nodes_[id];
    if (node.kind != NodeKind::kConstant) {
      access.buffer = BufferOf(id, group);
      return;
    }
    const auto constant = std::make_shared<Scalar>(node.constant);
    const bool integer = IsInteger(node.type.dtype);
    void* element = integer ? static_cast<void*>(&constant->integer) : &constant->real;
    meter_.Hold(kGrowingBytes<Tensor> + kLiteralOverheadBytes);
    plan_.literals.emplace_back(
        TensorType{integer ? DType::kI64 : DType::kF32, {}},
        std::shared_ptr<std::byte>(constant, static_cast<std::byte*>(element)));
    access.buffer = AddBuffer(Buffer::Role::kLiteral, static_cast<int>(plan_.literals.size()) - 1,
                              plan_.literals.back().type());
    access.layout = {.strides = Shape(access.layout.strides.size(), 0)};
    other_stride = 0;
  }

  // Returns the group's term for a node under `layout`. A new term becomes one of the node's uses.
  int Require(int group, NodeId id, const Layout& layout) {
    const auto [term, added] = groups_[group].TermFor(id, layout);
    if (added) AddTo(demands_[id], demands_[id].uses, {group, term});
    return term;
  }

  Group::Term& TermOf(Use use) { return groups_[use.group].term(use.term); }

  int AddGroup(const Shape& shape) {
    groups_.emplace_back(shape, meter_);
    charge_.Add(kGrowingBytes<NodeId>);
    group_anchors_.push_back(kNoNode);
    return static_cast<int>(groups_.size()) - 1;
  }

  // Adds an open term that covers the whole node to a group of the node's shape.
  Use Root(NodeId id, int group) {
    const Shape& shape = nodes_[id].type.shape;
    const Layout layout = groups_[group].Squeeze(shape, DenseLayout(shape));
    return {group, groups_[group].TermFor(id, layout).first};
  }

  void Visit(NodeId id) {
    const Node& node = nodes_[id];
    Demand& demand = demands_[id];
    if (demand.uses.empty() && demand.stores.empty() && demand.top_values == kNoBuffer) return;
    if (IsInMemory(node) || node.kind == NodeKind::kTopValues ||
        node.kind == NodeKind::kTopIndices) {
      CopyToOtherStores(id);
      LoadAllUses(id);
      if (node.kind == NodeKind::kTopValues) demands_[node.operands[0]].top_values = demand.buffer;
      if (node.kind == NodeKind::kTopIndices) AddTopK(id);
      return;
    }
    if (node.operands.empty() || node.kind == NodeKind::kView || traits_[id].worth_repeating()) {
      std::erase_if(demand.uses, [&](Use use) { return Proceed() && TryDefine(id, use); });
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

  void Load(NodeId id, Use use) {
    const BufferId buffer = BufferOf(id, use.group);
    const DType dtype = plan_.buffers[buffer].dtype;
    Group::Term& term = TermOf(use);
    term.instruction = {.kind = Kind::kLoad, .dtype = dtype, .lane = LaneOf(dtype)};
    term.access = {buffer, term.layout};
  }

  void LoadAllUses(NodeId id) {
    for (const Use use : std::exchange(demands_[id].uses, {})) {
      if (Proceed()) Load(id, use);
    }
  }

  // Turns each store to another buffer into a copy step, so the node writes only its own buffer.
  void CopyToOtherStores(NodeId id) {
    const BufferId own = BufferOf(id);
    std::vector<Access>& stores = demands_[id].stores;
    const Shape& shape = nodes_[id].type.shape;
    for (const Access& store : stores) {
      if (store.buffer == own || !Proceed(4 * kNanosecondsPerUse)) continue;
      const Use root = Root(id, AddGroup(shape));
      Load(id, root);
      Group& group = groups_[root.group];
      group.AddStore(root.term, {store.buffer, group.Squeeze(shape, store.layout)});
    }
    std::erase_if(stores, [&](const Access& store) { return store.buffer != own; });
  }

  void PassStore(NodeId from, NodeId to, Access store) {
    AddTo(demands_[to], demands_[to].stores, std::move(store));
    demands_[to].reader = std::max(demands_[to].reader, demands_[from].reader);
  }

  // A concat has no kernel: each part is written straight into its slice of the destination.
  void StoreParts(NodeId id) {
    const int axis = nodes_[id].index;
    for (Access store : demands_[id].stores) {
      for (const NodeId part : nodes_[id].operands) {
        if (!Proceed()) return;
        const int64_t size = nodes_[part].type.shape[axis];
        Access share = store;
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
    if (traits_[operand].anchor == kNoNode) return false;
    std::vector<Access> stores = demands_[id].stores;
    for (Access& store : stores) {
      std::optional<Layout> layout =
          ThroughInverse(nodes_[id], nodes_[operand].type.shape, store.layout);
      if (!layout) return false;
      store.layout = *std::move(layout);
    }
    for (Access& store : stores) PassStore(id, operand, std::move(store));
    return true;
  }

  // Computes the node in the first of its users to run, which also stores it for the others.
  bool TryJoinUser(NodeId id) {
    Demand& demand = demands_[id];
    if (demand.uses.empty()) return false;
    const Use host = std::ranges::max(demand.uses, {}, &Use::group);
    if (demand.reader >= host.group ||
        std::ranges::count(demand.uses, host.group, &Use::group) > 1) {
      return false;
    }
    Group& group = groups_[host.group];
    if (group.row_rank() > 0 && PicksFromLargeResult(nodes_[id])) return false;
    const TensorType& type = nodes_[id].type;
    const auto seen = [&](const Layout& layout) {
      return Compose(group.shape(), TermOf(host).layout, type.shape, layout);
    };
    if (demand.uses.size() > 1 || !demand.stores.empty()) {
      const auto is_seen = [&](const Access& store) { return seen(store.layout).has_value(); };
      if (!group.CanStore(TermOf(host).layout, type.elements())) return false;
      if (!std::ranges::all_of(demand.stores, is_seen)) return false;
    } else if (traits_[id].worth_storing() && Repeats(host)) {
      return false;
    }
    if (!TryDefine(id, host)) return false;
    std::erase_if(demand.uses, [&](Use use) { return use.group == host.group; });
    LoadAllUses(id);
    for (const Access& store : demand.stores) {
      group.AddStore(host.term, {store.buffer, seen(store.layout).value_or(Layout())});
    }
    return true;
  }

  // Whether the node gathers a few elements from the large result of a product or reduction. Fused
  // into a reduction, such a gather would lose the rows that it shares with its table, and the
  // table would have to be held whole instead of passing band by band.
  bool PicksFromLargeResult(const Node& node) const {
    if (node.kind != NodeKind::kGather || traits_[node.operands[0]].anchor == kNoNode) return false;
    return nodes_[node.operands[0]].type.elements() >=
           std::max<int64_t>(1 << 20, 16 * node.type.elements());
  }

  // Whether a large group would compute each element of the term many times.
  bool Repeats(Use use) {
    constexpr int64_t kLarge = 1 << 14;
    const Group& group = groups_[use.group];
    const Shape& strides = TermOf(use).layout.strides;
    int64_t repeats = 1;
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      if (strides[axis] == 0) repeats *= group.shape()[axis];
    }
    const bool per_row = group.CanStore(TermOf(use).layout, ElementCount(group.shape()) / repeats);
    return repeats >= 4 && !per_row && ElementCount(group.shape()) >= kLarge;
  }

  // Makes the node the root of a group that stores it.
  void Compute(NodeId id) {
    const Shape& shape = nodes_[id].type.shape;
    const int sibling = demands_[id].is_output ? FindSibling(id) : -1;
    const Use root = Root(id, sibling >= 0 ? sibling : AddGroup(shape));
    group_anchors_[root.group] = std::max(group_anchors_[root.group], traits_[id].anchor);
    Group& group = groups_[root.group];
    for (const Access& store : demands_[id].stores) {
      group.AddStore(root.term, {store.buffer, group.Squeeze(shape, store.layout)});
    }
    // The group has room, and has the node's shape.
    const bool defined = TryDefine(id, root);
    HP_DCHECK(defined);
  }

  // Horizontal fusion: a recent group of the same shape that can compute this output in the same
  // pass over memory, or -1.
  int FindSibling(NodeId id) const {
    constexpr int kRecentGroups = 8;
    const Node& node = nodes_[id];
    if (node.kind == NodeKind::kProduct || node.kind == NodeKind::kReduce) return -1;
    const Shape shape = WithoutUnitAxes(node.type.shape);
    const int youngest = static_cast<int>(groups_.size()) - 1;
    for (int index = youngest; index > std::max(demands_[id].reader, youngest - kRecentGroups);
         --index) {
      const Group& group = groups_[index];
      if (group.shape() == shape && group.has_room() && group.takes_stores() &&
          CanShareKernel(traits_[id].anchor, group_anchors_[index])) {
        return index;
      }
    }
    return -1;
  }

  bool CanShareKernel(NodeId a, NodeId b) const {
    return a == b || a == kNoNode || b == kNoNode ||
           (nodes_[a].kind == NodeKind::kReduce && nodes_[b].kind == NodeKind::kReduce);
  }

  void AddTopK(NodeId id) {
    const Node& node = nodes_[id];
    const TensorType& type = nodes_[node.operands[0]].type;
    BufferId values = demands_[id].top_values;
    if (values == kNoBuffer) {
      values =
          AddBuffer(Buffer::Role::kComputed, 0, {LaneType(LaneOf(type.dtype)), node.type.shape});
    }
    const int index = AddGroup(type.shape);
    Group& group = groups_[index];
    const Layout ranks = group.Squeeze(type.shape, DenseLayout(node.type.shape));
    const int term =
        Require(index, node.operands[0], group.Squeeze(type.shape, DenseLayout(type.shape)));
    group.SetTopK({term, node.type.shape.back(), {values, ranks}, {BufferOf(id), ranks}});
  }

  // Defines the use's term as the node's operation, if its group can compute that.
  bool TryDefine(NodeId id, Use use) {
    const Node& node = nodes_[id];
    const bool ends_soon = node.operands.empty() || (node.kind == NodeKind::kView &&
                                                     nodes_[node.operands[0]].operands.empty());
    if (!ends_soon && !groups_[use.group].has_room()) return false;
    Group::Term term = TermOf(use);
    term.instruction = {.op = node.op, .lane = LaneOf(node.type.dtype)};
    if (!Define(node, use.group, term)) return false;
    TermOf(use) = std::move(term);
    return true;
  }

  bool Define(const Node& node, int group, Group::Term& term) {
    Instruction& instruction = term.instruction;
    switch (node.kind) {
      case NodeKind::kConstant:
        term.constant = node.constant;
        return true;
      case NodeKind::kIota:
        instruction.kind = Kind::kIota;
        term.access.layout = term.layout;
        return true;
      case NodeKind::kRetype:
        term.alias = Require(group, node.operands[0], term.layout);
        return true;
      case NodeKind::kApply:
      case NodeKind::kLookup:
        instruction.kind = node.kind == NodeKind::kApply ? Kind::kApply : Kind::kLookup;
        if (node.kind == NodeKind::kLookup) instruction.dtype = node.type.dtype;
        for (size_t i = 0; i < node.operands.size(); ++i) {
          instruction.operands[i] = Require(group, node.operands[i], term.layout);
        }
        term.label = LabelOf(node);
        return true;
      case NodeKind::kView:
      case NodeKind::kGather:
        return DefineStrided(node, group, term);
      case NodeKind::kProduct:
        return DefineProduct(node, group, term);
      case NodeKind::kReduce:
        return DefineReduce(node, group, term);
      // These are always in memory by the time that a group reads them.
      case NodeKind::kBinding:
      case NodeKind::kLiteral:
      case NodeKind::kConcat:
      case NodeKind::kTopIndices:
      case NodeKind::kTopValues:
        break;
    }
    return false;
  }

  bool DefineStrided(const Node& node, int group, Group::Term& term) {
    const std::optional<Layout> layout =
        Compose(groups_[group].shape(), term.layout, node.type.shape, node.layout);
    if (!layout) return false;
    if (node.kind == NodeKind::kView) {
      term.alias = Require(group, node.operands[0], *layout);
      return true;
    }
    term.access = {.layout = *layout, .gathered = {node.index_limit, node.index_stride}};
    ReadFromMemory(node.operands[0], group, term.access, term.access.gathered.stride);
    term.instruction.kind = Kind::kGather;
    term.instruction.dtype = plan_.buffers[term.access.buffer].dtype;
    term.instruction.operands[0] = Require(group, node.operands[1], term.layout);
    term.label = LabelOf(node);
    return true;
  }

  bool DefineProduct(const Node& node, int index, Group::Term& term) {
    Group& group = groups_[index];
    if (!group.takes_product()) return false;
    std::optional<FactorSources> found = FindFactors(nodes_, node, group, term.layout);
    if (!found) return false;
    Group::Product& product = found->product;
    ReadFromMemory(found->left, index, product.left.access, product.left.depth_stride);
    ReadFromMemory(found->right, index, product.right.access, product.right.depth_stride);
    group.SetProduct(std::move(product));
    term.instruction.kind = Kind::kReceive;
    return true;
  }

  bool DefineReduce(const Node& node, int index, Group::Term& term) {
    Group& group = groups_[index];
    const Shape row_shape = RowShapeOf(node, nodes_[node.operands[0]]);
    if (!group.CanReduce(term.layout, row_shape)) return false;
    group.StartReducing(term.layout, row_shape);
    term.layout.strides.resize(group.shape().size(), 0);

    const int64_t row_length = ElementCount(row_shape);
    Layout rows = term.layout;
    rows.offset *= row_length;
    for (int64_t& stride : rows.strides) stride *= row_length;
    std::ranges::copy_backward(DenseLayout(row_shape).strides, rows.strides.end());
    term.instruction.kind = Kind::kReduce;
    term.instruction.operands[0] = Require(index, node.operands[0], rows);
    term.label = LabelOf(node);
    return true;
  }

  const Nodes& nodes_;
  Plan& plan_;
  CompileMeter& meter_;
  MemoryCharge charge_;  // for the memory that is freed with the fuser
  const std::vector<NodeTraits> traits_;
  std::vector<Demand> demands_;
  std::deque<Group> groups_;
  std::vector<NodeId> group_anchors_;
};

}  // namespace

absl::StatusOr<std::vector<Step>> Fuse(const Graph& graph, Plan& plan, CompileMeter& meter) {
  MemoryCharge traits_charge(meter);
  HP_ASSIGN_OR_RETURN(std::vector<NodeTraits> traits, TraitsOf(graph.nodes, traits_charge));
  return Fuser(graph.nodes, std::move(traits), plan, meter).Run(graph.outputs);
}

}  // namespace halfpipe
