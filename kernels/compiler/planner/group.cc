#include "kernels/compiler/planner/group.h"

#include <algorithm>
#include <span>
#include <utility>

#include "kernels/base/check.h"

namespace halfpipe {
namespace {

using Kind = Instruction::Kind;

constexpr size_t kMaxTerms = 160;

bool AllZero(std::span<const int64_t> strides) {
  return std::ranges::all_of(strides, [](int64_t stride) { return stride == 0; });
}

bool NoneZero(std::span<const int64_t> strides) {
  return std::ranges::find(strides, 0) == strides.end();
}

Access Written(Access access) {
  access.is_written = true;
  return access;
}

// Whether a store of `dtype` would round as `instruction` does anyway.
bool RoundsLikeStoreOf(DType dtype, const Instruction& instruction) {
  return IsHalf(dtype) && instruction.kind == Kind::kApply && instruction.op == NarrowingOp(dtype);
}

void MarkPerRow(Step& step) {
  for (Instruction& instruction : step.tape) {
    const auto is_per_row = [&](int operand) { return operand < 0 || step.tape[operand].per_row; };
    const bool stays_put =
        !instruction.has_access() ||
        AllZero(std::span(step.accesses[instruction.argument].layout.strides).last(step.row_rank));
    instruction.per_row = instruction.kind == Kind::kReduce ||
                          (stays_put && std::ranges::all_of(instruction.operands, is_per_row));
  }
}

}  // namespace

Shape WithoutUnitAxes(const Shape& shape) {
  Shape result;
  std::ranges::remove_copy(shape, std::back_inserter(result), 1);
  return result;
}

Group::Group(const Shape& source_shape, CompileMeter& meter)
    : charge_(meter, kBytes<Group> + 2 * kAllocationOverhead),
      source_shape_(source_shape),
      shape_(WithoutUnitAxes(source_shape)) {}

template <typename T>
void Group::Append(std::vector<T>& vector, T element) {
  const int64_t before = HeapBytes(vector);
  vector.push_back(std::move(element));
  charge_.Add(HeapBytes(vector) - before);
}

bool Group::has_room() const { return terms_.size() + stores_.size() < kMaxTerms; }

Layout Group::Squeeze(const Shape& source_shape, const Layout& layout) const {
  Layout result{.offset = layout.offset};
  for (size_t axis = 0; axis < source_shape.size(); ++axis) {
    if (source_shape[axis] != 1) result.strides.push_back(layout.strides[axis]);
  }
  result.strides.resize(shape_.size(), 0);
  return result;
}

std::pair<int, bool> Group::TermFor(NodeId node, const Layout& layout) {
  const auto found = std::ranges::find_if(
      terms_, [&](const Term& term) { return term.node == node && term.layout == layout; });
  const int index = static_cast<int>(found - terms_.begin());
  if (found != terms_.end()) return {index, false};
  Append(terms_, {.node = node, .layout = layout});
  return {index, true};
}

bool Group::CanStore(const Layout& layout, int64_t elements) const {
  if (!takes_stores()) return false;
  Shape shape = shape_;
  Layout visited = layout;
  if (AllZero(std::span(layout.strides).last(row_rank_))) {
    shape.resize(shape.size() - row_rank_);
    visited.strides.resize(shape.size());
  }
  return IsPermutation(shape, visited, elements);
}

void Group::AddStore(int term, Access access) { Append(stores_, {term, std::move(access)}); }

void Group::SetTopK(TopK top_k) {
  HP_DCHECK(is<Map>() && stores_.empty());
  kind_ = std::move(top_k);
  row_rank_ = 1;
}

void Group::SetProduct(Product product) {
  HP_DCHECK(takes_product());
  if (TopK* top_k = std::get_if<TopK>(&kind_)) {
    top_k->source = std::move(product);
  } else {
    kind_ = std::move(product);
  }
}

bool Group::EndsWithRow(const Layout& layout, const Shape& row_shape) const {
  const size_t rank = row_shape.size();
  return rank <= shape_.size() && std::ranges::equal(std::span(shape_).last(rank), row_shape) &&
         AllZero(std::span(layout.strides).last(rank));
}

bool Group::CanReduce(const Layout& layout, const Shape& row_shape) const {
  if (!is<Map>() && !is<Reduce>()) return false;
  // A stride of 0 outside the row would have the same row reduced again and again.
  const std::span strides(layout.strides);
  if (!EndsWithRow(layout, row_shape)) return row_rank_ == 0 && NoneZero(strides);
  return (row_rank_ == 0 || std::cmp_equal(row_rank_, row_shape.size())) &&
         NoneZero(strides.first(strides.size() - row_shape.size()));
}

void Group::StartReducing(const Layout& layout, const Shape& row_shape) {
  kind_ = Reduce();
  row_rank_ = static_cast<int>(row_shape.size());
  if (EndsWithRow(layout, row_shape)) return;
  shape_.insert(shape_.end(), row_shape.begin(), row_shape.end());
  for (Term& term : terms_) {
    term.layout.strides.resize(shape_.size(), 0);
    term.access.layout.strides.resize(shape_.size(), 0);
  }
  for (Store& store : stores_) store.access.layout.strides.resize(shape_.size(), 0);
}

int Group::WithoutAliases(int term) const {
  while (terms_[term].alias >= 0) term = terms_[term].alias;
  return term;
}

int Group::Emit(int index, std::vector<int>& emitted, Step& step) const {
  index = WithoutAliases(index);
  if (emitted[index] >= 0) return emitted[index];
  const Term& term = terms_[index];
  Instruction instruction = term.instruction;
  for (int& operand : instruction.operands) {
    if (operand >= 0) operand = Emit(operand, emitted, step);
  }
  if (instruction.kind == Kind::kConstant) {
    instruction.argument = static_cast<int>(step.constants.size());
    step.constants.push_back(term.constant);
  } else if (instruction.kind == Kind::kIota || term.access.buffer != kNoBuffer) {
    instruction.argument = step.AddAccess(term.access);
  }
  if (!term.label.empty()) step.fused.push_back(term.label);
  step.tape.push_back(instruction);
  return emitted[index] = static_cast<int>(step.tape.size()) - 1;
}

void Group::EmitStore(const Store& store, DType dtype, std::vector<int>& emitted,
                      Step& step) const {
  // A store rounds by itself, so a rounding just before it would only cost time.
  const Term& term = terms_[WithoutAliases(store.term)];
  const bool skips_rounding = RoundsLikeStoreOf(dtype, term.instruction);
  const int value = Emit(skips_rounding ? term.instruction.operands[0] : store.term, emitted, step);
  if (skips_rounding) step.fused.push_back(term.label);
  step.tape.push_back({.kind = Kind::kStore,
                       .dtype = dtype,
                       .lane = step.tape[value].lane,
                       .operands = {value, -1, -1},
                       .argument = step.AddAccess(Written(store.access))});
}

MapStep Group::Finish(const Map& /*map*/, std::vector<int>& /*emitted*/, Step& step) const {
  if (step.fused.empty()) step.fused.emplace_back("copy");
  return {source_shape_};
}

ReduceStep Group::Finish(const Reduce& /*reduce*/, std::vector<int>& /*emitted*/,
                         Step& step) const {
  MarkPerRow(step);
  return {};
}

ProductStep Group::Finish(const Product& product, std::vector<int>& /*emitted*/, Step& step) const {
  const auto add = [&](const Factor& factor) {
    return ProductStep::Factor{step.AddAccess(factor.access), factor.depth_stride};
  };
  const ProductStep finished{add(product.left), add(product.right), product.depth};
  step.row_rank = 1;
  if (!product.has_columns) step.InsertUnitAxis(step.shape.size());
  return finished;
}

TopKStep Group::Finish(const TopK& top_k, std::vector<int>& emitted, Step& step) const {
  const int scores = Emit(top_k.scores, emitted, step);
  step.tape.push_back(
      {.kind = Kind::kYield, .lane = step.tape[scores].lane, .operands = {scores, -1, -1}});
  step.fused.emplace_back("topk");
  TopKStep finished{top_k.k, step.AddAccess(Written(top_k.values)),
                    step.AddAccess(Written(top_k.positions))};
  if (top_k.source) finished.source = Finish(*top_k.source, emitted, step);
  return finished;
}

Step Group::ToStep(const std::vector<Buffer>& buffers) const {
  Step step{{.shape = shape_, .row_rank = row_rank_}};
  std::vector<int> emitted(terms_.size(), -1);
  for (const Store& store : stores_) {
    EmitStore(store, buffers[store.access.buffer].dtype, emitted, step);
  }
  std::visit([&](const auto& kind) { step.kind = Finish(kind, emitted, step); }, kind_);
  step.MergeAxes();
  return step;
}

}  // namespace halfpipe
