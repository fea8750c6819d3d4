#include "kernels/compiler/planner/fuse/fusion_state.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/compiler/planner/fuse/emit.h"

namespace halfpipe {

FusionState::FusionState(const Nodes& nodes, Plan& plan, CompileMeter& meter)
    : nodes_(nodes),
      plan_(plan),
      meter_(meter),
      charge_(meter, std::ssize(nodes) * kBytes<Demand>) {
  constexpr int64_t kNanosecondsEach = 50;
  if (!Proceed(0)) return;
  demands_.reserve(nodes.size());
  while (demands_.size() < nodes.size() && Proceed(kNanosecondsEach)) demands_.emplace_back();
  for (const Binding& binding : plan.bindings) {
    if (!Proceed(kNanosecondsEach)) return;
    AddBuffer(Buffer::Role::kBinding, static_cast<int>(plan.buffers.size()), binding.type.dtype,
              binding.type.elements());
  }
}

template <typename T>
void FusionState::AddTo(Demand& demand, std::vector<T>& list, T element) {
  const int64_t bytes = list.empty() ? kBytes<T> + kAllocationOverhead : kGrowingBytes<T>;
  demand.bytes += bytes;
  charge_.Add(bytes);
  list.push_back(std::move(element));
}

void FusionState::Forget(NodeId id) {
  charge_.Add(-demands_[id].bytes);
  demands_[id] = {};
}

void FusionState::AddStore(NodeId id, SymAccess store) {
  AddTo(demands_[id], demands_[id].stores, std::move(store));
}

int FusionState::AddGroup(const SymShape& shape) {
  groups_.emplace_back(shape, meter_);
  return group_count() - 1;
}

int FusionState::Require(int group, NodeId id, const SymLayout& layout) {
  const auto [term, added] = groups_[group].TermFor(id, layout);
  if (added) AddTo(demands_[id], demands_[id].uses, {group, term});
  return term;
}

BufferId FusionState::AddBuffer(Buffer::Role role, int index, DType dtype, SymInt elements) {
  meter_.Hold(kGrowingBytes<Buffer>);
  charge_.Add(kGrowingBytes<int>);
  readers_.push_back(1);
  plan_.buffers.push_back(
      {.role = role, .index = index, .dtype = dtype, .elements = elements.ValueOrPlaceholder()});
  return static_cast<BufferId>(plan_.buffers.size()) - 1;
}

BufferId FusionState::BufferOf(NodeId id, int reader) {
  const Node& node = nodes_[id];
  Demand& demand = demands_[id];
  demand.reader = std::max(demand.reader, reader);
  if (demand.buffer != kNoBuffer) {
    ++readers_[demand.buffer];
    return demand.buffer;
  }
  if (node.kind == NodeKind::kBinding) return demand.buffer = node.index;
  const SymInt elements = node.type.elements();
  if (node.kind == NodeKind::kLiteral) {
    return demand.buffer = AddBuffer(Buffer::Role::kLiteral, node.index, node.type.dtype, elements);
  }
  demand.buffer =
      AddBuffer(Buffer::Role::kComputed, 0, node.exact ? node.type.dtype : DType::kF32, elements);
  if (elements > 0) AddStore(id, {demand.buffer, DenseLayout(node.type.shape)});
  return demand.buffer;
}

BufferId FusionState::ReadFromMemory(Source& source, int group) {
  const Node& node = nodes_[source.node];
  if (node.kind != NodeKind::kConstant) return BufferOf(source.node, group);
  // A bool keeps its type, which tells a mask from a bias. So does a byte, which a product can
  // read.
  struct Element {
    Scalar lane;
    uint8_t byte = 0;
  };
  const Lane lane = LaneOf(node.type.dtype);
  const Scalar value = ScalarOf(node.constant.Specialize(), lane);
  const auto element = std::make_shared<Element>(Element{
      value, static_cast<uint8_t>(lane == Lane::kInteger ? value.integer : value.real != 0)});
  DType dtype = LaneType(lane);
  void* data = &element->lane.real;
  if (lane == Lane::kInteger) data = &element->lane.integer;
  if (SizeOf(node.type.dtype) == 1) {
    dtype = node.type.dtype;
    data = &element->byte;
  }
  meter_.Hold(kGrowingBytes<Tensor> + kLiteralOverheadBytes);
  plan_.literals.emplace_back(TensorType{dtype, {}},
                              std::shared_ptr<std::byte>(element, static_cast<std::byte*>(data)));
  source.layout = {0, SymShape(source.layout.strides.size(), 0)};
  return AddBuffer(Buffer::Role::kLiteral, static_cast<int>(plan_.literals.size()) - 1, dtype, 1);
}

void FusionState::ReadFromMemory(Operand& operand, int group) {
  for (Parts::Part& part : operand.parts) {
    operand.buffers.push_back(ReadFromMemory(part.source, group));
  }
  groups_[group].Account(operand);
  Proceed(std::ssize(operand.parts) * kNanosecondsPerUse);
}

absl::StatusOr<std::vector<StepTemplate>> FusionState::TakeSteps() {
  meter_.Hold(std::ssize(groups_) * kBytes<StepTemplate>);
  HP_RETURN_IF_ERROR(meter_.Spend(0));
  std::vector<StepTemplate> steps;
  steps.reserve(groups_.size());
  for (; !groups_.empty(); groups_.pop_back()) {
    if (groups_.back().is_dropped()) continue;
    const StepTemplate& added = steps.emplace_back(EmitStep(groups_.back(), plan_.buffers));
    meter_.Hold(added.heap_bytes());
    HP_RETURN_IF_ERROR(meter_.Spend(std::ssize(added.step.tape) * kNanosecondsPerUse));
  }
  return steps;
}

}  // namespace halfpipe
