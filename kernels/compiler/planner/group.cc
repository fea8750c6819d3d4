#include "kernels/compiler/planner/group.h"

#include <algorithm>
#include <span>
#include <utility>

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

int AddAccess(Step& step, Access access, bool written = false) {
  step.written.push_back(written);
  step.accesses.push_back(std::move(access));
  return static_cast<int>(step.accesses.size()) - 1;
}

void InsertUnitAxis(Step& step, size_t axis) {
  step.shape.insert(step.shape.begin() + axis, 1);
  for (Access& access : step.accesses) {
    access.layout.strides.insert(access.layout.strides.begin() + axis, 0);
  }
}

void EraseAxis(Step& step, size_t axis) {
  step.shape.erase(step.shape.begin() + axis);
  for (Access& access : step.accesses) {
    access.layout.strides.erase(access.layout.strides.begin() + axis);
  }
}

void MarkPerRow(Step& step) {
  for (Instruction& instruction : step.tape) {
    const auto is_per_row = [&](int operand) { return operand < 0 || step.tape[operand].per_row; };
    const bool has_access = instruction.argument >= 0 && instruction.kind != Kind::kConstant;
    const bool stays_put =
        !has_access ||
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

void MergeAxes(Step& step) {
  const size_t first_row_axis = step.shape.size() - step.row_rank;
  for (size_t axis = step.shape.size(); axis-- > 0;) {
    if (axis < first_row_axis && step.shape[axis] == 1) {
      EraseAxis(step, axis);
      continue;
    }
    const size_t inner = axis + 1;
    const bool starts_row = axis < first_row_axis && inner + step.row_rank == step.shape.size();
    if (inner == step.shape.size() || starts_row) continue;
    const auto walks_as_one = [&](const Access& access) {
      return access.layout.strides[axis] == access.layout.strides[inner] * step.shape[inner];
    };
    if (!std::ranges::all_of(step.accesses, walks_as_one)) continue;
    step.shape[inner] *= step.shape[axis];
    EraseAxis(step, axis);
    if (axis >= first_row_axis) --step.row_rank;
  }
  if (step.shape.empty()) InsertUnitAxis(step, 0);
  if (step.kind == Step::Kind::kProduct) {
    const size_t rank = step.shape.size();
    if (rank == 1 || step.accesses[step.product.right].layout.strides[rank - 2] != 0) {
      InsertUnitAxis(step, rank - 1);
    }
  }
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
  if (has_top_k()) return false;
  Shape shape = shape_;
  Layout visited = layout;
  if (AllZero(std::span(layout.strides).last(row_rank_))) {
    shape.resize(shape.size() - row_rank_);
    visited.strides.resize(shape.size());
  }
  return IsPermutation(shape, visited, elements);
}

void Group::AddStore(int term, Access access) { Append(stores_, {term, std::move(access)}); }

void Group::SetTopK(int term, int64_t k, Access values, Access indices) {
  top_k_ = k;
  row_rank_ = 1;
  AddStore(term, std::move(values));
  AddStore(term, std::move(indices));
}

bool Group::EndsWithRow(const Layout& layout, const Shape& row_shape) const {
  const size_t rank = row_shape.size();
  return rank <= shape_.size() && std::ranges::equal(std::span(shape_).last(rank), row_shape) &&
         AllZero(std::span(layout.strides).last(rank));
}

bool Group::CanReduce(const Layout& layout, const Shape& row_shape) const {
  if (has_product() || has_top_k()) return false;
  // A stride of 0 outside the row would have the same row reduced again and again.
  const std::span strides(layout.strides);
  if (!EndsWithRow(layout, row_shape)) return row_rank_ == 0 && NoneZero(strides);
  return (row_rank_ == 0 || std::cmp_equal(row_rank_, row_shape.size())) &&
         NoneZero(strides.first(strides.size() - row_shape.size()));
}

void Group::StartReducing(const Layout& layout, const Shape& row_shape) {
  row_rank_ = static_cast<int>(row_shape.size());
  if (EndsWithRow(layout, row_shape)) return;
  shape_.insert(shape_.end(), row_shape.begin(), row_shape.end());
  source_shape_ = shape_;
  for (Term& term : terms_) {
    term.layout.strides.resize(shape_.size(), 0);
    term.access.layout.strides.resize(shape_.size(), 0);
  }
  for (Store& store : stores_) store.access.layout.strides.resize(shape_.size(), 0);
}

int Group::Emit(int index, std::vector<int>& emitted, Step& step) const {
  if (emitted[index] >= 0) return emitted[index];
  const Term& term = terms_[index];
  if (term.alias >= 0) return emitted[index] = Emit(term.alias, emitted, step);

  Instruction instruction = term.instruction;
  for (int& operand : instruction.operands) {
    if (operand >= 0) operand = Emit(operand, emitted, step);
  }
  if (instruction.kind == Kind::kConstant) {
    instruction.argument = static_cast<int>(step.constants.size());
    step.constants.push_back(term.constant);
  } else if (instruction.kind == Kind::kIota || term.access.buffer != kNoBuffer) {
    instruction.argument = AddAccess(step, term.access);
  }
  if (!term.label.empty()) step.fused.push_back(term.label);
  step.tape.push_back(instruction);
  return emitted[index] = static_cast<int>(step.tape.size()) - 1;
}

Step Group::ToStep(const std::vector<Buffer>& buffers) const {
  Step step{.kind = row_rank_ > 0 ? Step::Kind::kRows : Step::Kind::kMap,
            .shape = shape_,
            .row_rank = row_rank_,
            .top_k = top_k_,
            .source_shape = source_shape_};
  if (factors_) {
    step.kind = Step::Kind::kProduct;
    step.row_rank = 1;
    step.product = {AddAccess(step, factors_->left), AddAccess(step, factors_->right)};
  }
  std::vector<int> emitted(terms_.size(), -1);
  for (const Store& store : stores_) {
    const int value = Emit(store.term, emitted, step);
    step.tape.push_back({.kind = has_top_k() ? Kind::kTopK : Kind::kStore,
                         .dtype = buffers[store.access.buffer].dtype,
                         .lane = step.tape[value].lane,
                         .operands = {value, -1, -1},
                         .argument = AddAccess(step, store.access, /*written=*/true)});
  }
  if (has_top_k()) {
    step.tape.pop_back();  // one instruction writes both the values and the indices
    step.fused.emplace_back("topk");
  }
  if (factors_ && !factors_->has_columns) InsertUnitAxis(step, step.shape.size());
  if (step.kind == Step::Kind::kRows && !has_top_k()) MarkPerRow(step);
  MergeAxes(step);
  return step;
}

}  // namespace halfpipe
