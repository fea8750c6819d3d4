#include "kernels/compiler/planner/fuse/group.h"

#include <algorithm>
#include <span>
#include <utility>

#include "kernels/base/check.h"

namespace halfpipe {
namespace {

bool AllZero(std::span<const SymInt> strides) {
  return std::ranges::all_of(strides, [](SymInt stride) { return stride == 0; });
}

bool NoneZero(std::span<const SymInt> strides) {
  return std::ranges::none_of(strides, [](SymInt stride) { return stride == 0; });
}

}  // namespace

Group::Group(const SymShape& source_shape, CompileMeter& meter)
    : charge_(meter, kBytes<Group> + 2 * kAllocationOverhead),
      source_shape_(source_shape),
      shape_(WithoutUnitAxes(source_shape)) {}

template <typename T>
void Group::Append(std::vector<T>& vector, T element) {
  const int64_t before = HeapBytes(vector);
  vector.push_back(std::move(element));
  charge_.Add(HeapBytes(vector) - before);
}

bool Group::has_room() const { return terms_.size() + stores_.size() + extra_parts_ < kMaxTerms; }

int Group::WithoutAliases(int term) const {
  while (terms_[term].alias >= 0) term = terms_[term].alias;
  return term;
}

SymLayout Group::Squeeze(const SymShape& source_shape, const SymLayout& layout) const {
  SymLayout result{.offset = layout.offset};
  for (size_t axis = 0; axis < source_shape.size(); ++axis) {
    if (source_shape[axis] != 1) result.strides.push_back(layout.strides[axis]);
  }
  result.strides.resize(shape_.size(), 0);
  return result;
}

std::pair<int, bool> Group::TermFor(NodeId node, const SymLayout& layout) {
  const auto found = std::ranges::find_if(
      terms_, [&](const Term& term) { return term.node == node && term.layout == layout; });
  const int index = static_cast<int>(found - terms_.begin());
  if (found != terms_.end()) return {index, false};
  Append(terms_, {.node = node, .layout = layout});
  return {index, true};
}

bool Group::CanStore(const SymLayout& layout, SymInt elements) const {
  if (!takes_stores()) return false;
  SymShape shape = shape_;
  SymLayout visited = layout;
  if (AllZero(std::span(layout.strides).last(row_rank_))) {
    shape.resize(shape.size() - row_rank_);
    visited.strides.resize(shape.size());
  }
  return IsPermutation(shape, visited, elements);
}

void Group::AddStore(int term, SymAccess access) { Append(stores_, {term, std::move(access)}); }

void Group::SetKind(Kind kind, int row_rank) {
  HP_DCHECK(is<Map>());
  kind_ = std::move(kind);
  row_rank_ = row_rank;
}

void Group::SetProduct(Product product) {
  HP_DCHECK(takes_product());
  if (TopK* top_k = std::get_if<TopK>(&kind_)) {
    top_k->source = std::move(product);
  } else {
    kind_ = std::move(product);
  }
}

void Group::Account(const Operand& operand) {
  extra_parts_ += operand.parts.size() - 1;
  charge_.Add(operand.heap_bytes());
}

bool Group::EndsWithRow(const SymLayout& layout, const SymShape& row_shape) const {
  const size_t rank = row_shape.size();
  return rank <= shape_.size() && std::ranges::equal(std::span(shape_).last(rank), row_shape) &&
         AllZero(std::span(layout.strides).last(rank));
}

bool Group::CanReduce(const SymLayout& layout, const SymShape& row_shape) const {
  if (!is<Map>() && !is<Reduce>()) return false;
  // A stride of 0 outside the row would have the same row reduced again and again.
  const std::span strides(layout.strides);
  if (!EndsWithRow(layout, row_shape)) return row_rank_ == 0 && NoneZero(strides);
  return (row_rank_ == 0 || std::cmp_equal(row_rank_, row_shape.size())) &&
         NoneZero(strides.first(strides.size() - row_shape.size()));
}

void Group::StartReducing(const SymLayout& layout, const SymShape& row_shape) {
  kind_ = Reduce();
  row_rank_ = static_cast<int>(row_shape.size());
  if (EndsWithRow(layout, row_shape)) return;
  shape_.insert(shape_.end(), row_shape.begin(), row_shape.end());
  for (Term& term : terms_) {
    term.layout.strides.resize(shape_.size(), 0);
    term.access.layout.strides.resize(shape_.size(), 0);
    for (Parts::Part& part : term.concat.parts) part.source.layout.strides.resize(shape_.size(), 0);
  }
  for (Store& store : stores_) store.access.layout.strides.resize(shape_.size(), 0);
}

void Group::Narrow(size_t axis, SymInt size, std::vector<Term> terms, std::vector<Store> stores) {
  HP_DCHECK(is<Map>());
  shape_[axis] = size;
  source_shape_ = shape_;
  if (size == 1) {
    const auto drop_axis = [&](SymShape& sizes) {
      if (!sizes.empty()) sizes.erase(sizes.begin() + axis);
    };
    drop_axis(shape_);
    for (Term& term : terms) drop_axis(term.access.layout.strides);
    for (Store& store : stores) drop_axis(store.access.layout.strides);
  }
  charge_.Add(HeapBytes(terms) + HeapBytes(stores) - HeapBytes(terms_) - HeapBytes(stores_));
  terms_ = std::move(terms);
  stores_ = std::move(stores);
}

}  // namespace halfpipe
