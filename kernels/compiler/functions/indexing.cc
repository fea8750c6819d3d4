#include "kernels/compiler/functions/indexing.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <span>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/compiler/syntax/diagnostics.h"

namespace halfpipe::language {
namespace {

bool IsSlice(const Value& value) { return value.sequence() != nullptr && value.list() == nullptr; }

// The positions that a slice picks from `size` items, by Python's rules.
absl::StatusOr<SymRange> ResolveSlice(const GraphBuilder& graph, const Value& slice, SymInt size) {
  const std::span<const Value> parts = slice.sequence()->items();
  for (const Value& part : parts) {
    if (!part.is_none()) HP_RETURN_IF_ERROR(ToInteger(graph, part, "a slice's bound").status());
  }
  const int64_t step = parts[2].is_none() ? 1 : parts[2].integer().Specialize();
  if (step == 0) return Invalid("a slice's step cannot be 0");
  const SymInt lowest = step > 0 ? 0 : -1;
  const SymInt highest = size + lowest;
  const auto bound = [&](const Value& part, SymInt omitted) {
    if (part.is_none()) return omitted;
    const SymInt written = part.integer();
    return Min(Max(written < 0 ? written + size : written, lowest), highest);
  };
  SymRange range{bound(parts[0], step > 0 ? lowest : highest),
                 bound(parts[1], step > 0 ? highest : lowest), step};
  // With at most one item the step is unused. Reset it, because a huge one would overflow a stride.
  if (range.size() <= 1) range = {range.start, range.start + range.size(), 1};
  return range;
}

std::optional<SymInt> ResolvePosition(SymInt index, SymInt size) {
  if (index < -size || index >= size) return std::nullopt;
  return index < 0 ? index + size : index;
}

absl::StatusOr<Value> IndexList(const GraphBuilder& graph, const Value& value, const Value& index) {
  const Sequence& list = *value.list();
  if (IsSlice(index)) {
    HP_ASSIGN_OR_RETURN(const SymRange range, ResolveSlice(graph, index, std::ssize(list.items())));
    auto slice = std::make_shared<Sequence>(list.kind(), graph.meter());
    HP_RETURN_IF_ERROR(slice->Extend(list.items(), range.Specialize()));
    return Value(std::move(slice));
  }
  HP_ASSIGN_OR_RETURN(const SymInt written, ToInteger(graph, index, "a list's index"));
  if (const auto position = ResolvePosition(written, std::ssize(list.items()))) {
    return list.items()[position->Specialize()];
  }
  return Invalid("index ", written.hint(), " is out of range for ", Describe(graph, value));
}

absl::StatusOr<Value> GatherRows(GraphBuilder& graph, NodeId table, NodeId ids) {
  const auto refuse = [&](const auto&... why) {
    return Invalid("cannot index ", graph.type(table).ToString(), " with ",
                   graph.type(ids).ToString(), ": ", why...);
  };
  if (graph.dtype(ids) == DType::kBool) {
    return refuse(
        "the result's size would depend on data; where(mask, a, b) chooses elements and keeps the "
        "shape");
  }
  if (!IsInteger(graph.dtype(ids))) return refuse("indices must be integers, as in i64(ids)");
  const SymShape& sizes = graph.shape(table);
  if (sizes.empty()) return refuse("it has no axis");

  SymShape shape = graph.shape(ids);
  shape.insert(shape.end(), sizes.begin() + 1, sizes.end());
  if (const absl::Status fits = CheckShape(shape); !fits.ok()) return refuse(fits.message());
  SymLayout per_id = DenseLayout(graph.shape(ids));
  per_id.strides.resize(shape.size(), 0);
  SymLayout within_row = DenseLayout(SymShape(sizes.begin() + 1, sizes.end()));
  within_row.strides.insert(within_row.strides.begin(), graph.shape(ids).size(), 0);
  const NodeId indices = graph.View(ids, shape, std::move(per_id));
  return Value::Of(graph.Gather(table, 0, indices, std::move(within_row)));
}

// How many axes `...` stands for.
absl::StatusOr<size_t> CountUnindexedAxes(const GraphBuilder& graph, NodeId x,
                                          std::span<const Value> items) {
  // The most that can be valid: an index for each axis, as many `None`s, and one `...`.
  if (items.size() > 2 * kMaxRank + 1) {
    return Invalid("too many indices for ", graph.type(x).ToString(), ": ", items.size(),
                   ", where the highest rank is ", kMaxRank);
  }
  size_t indexed = 0;
  for (const Value& item : items) {
    if (item.tensor() != nullptr || (item.list() != nullptr && items.size() > 1)) {
      return Invalid(
          "a gather takes one integer tensor as its only index, as in table[ids]; "
          "take_along_axis() gathers along other axes");
    }
    if (item.list() != nullptr) {
      const auto is_bool = [](const Value& entry) {
        return entry.is_constant() && DefaultType(entry.hint()) == DType::kBool;
      };
      return Invalid("a list is no index; ",
                     std::ranges::any_of(item.list()->items(), is_bool)
                         ? "gather the positions that are True"
                         : "make a tensor of it",
                     ", as in x[i64([0, 2])]");
    }
    if (item.is_none() || item.is_ellipsis()) continue;
    if (!item.is_integer() && !IsSlice(item)) {
      return WrongKind(graph, item, "an index", "an integer, a slice, None or '...'");
    }
    ++indexed;
  }
  if (std::ranges::count_if(items, &Value::is_ellipsis) > 1) {
    return Invalid("an index may hold only one '...'");
  }
  if (indexed > graph.shape(x).size()) {
    return Invalid("too many indices for ", graph.type(x).ToString(), ": ", indexed);
  }
  return graph.shape(x).size() - indexed;
}

absl::StatusOr<Value> SliceTensor(GraphBuilder& graph, NodeId x, std::span<const Value> items) {
  HP_ASSIGN_OR_RETURN(const size_t unindexed, CountUnindexedAxes(graph, x, items));
  const SymShape& sizes = graph.shape(x);
  const SymShape strides = DenseLayout(sizes).strides;
  SymShape shape;
  SymLayout layout;
  size_t axis = 0;
  const auto take = [&](SymInt start, SymInt count, int64_t step) {
    shape.push_back(count);
    layout.offset += start * strides[axis];
    layout.strides.push_back(step * strides[axis++]);
  };
  for (const Value& item : items) {
    if (item.is_none()) {
      shape.push_back(1);
      layout.strides.push_back(0);
    } else if (item.is_ellipsis()) {
      for (size_t i = 0; i < unindexed; ++i) take(0, sizes[axis], 1);
    } else if (IsSlice(item)) {
      HP_ASSIGN_OR_RETURN(const SymRange range, ResolveSlice(graph, item, sizes[axis]));
      take(range.start, range.size(), range.step);
    } else if (const auto position = ResolvePosition(item.integer(), sizes[axis])) {
      layout.offset += *position * strides[axis++];
    } else {
      return Invalid("index ", item.integer().hint(), " is out of range for axis ", axis, " of ",
                     graph.type(x).ToString());
    }
  }
  while (axis < sizes.size()) take(0, sizes[axis], 1);
  HP_RETURN_IF_ERROR(CheckShape(shape));
  return Value::Of(graph.View(x, shape, std::move(layout)));
}

}  // namespace

absl::StatusOr<Value> Index(GraphBuilder& graph, const Value& value, const Value& index) {
  if (value.list() != nullptr) return IndexList(graph, value, index);
  if (value.tensor() == nullptr) {
    return WrongKind(graph, value, "what is indexed", "a tensor, a list or a name prefix");
  }
  const NodeId x = value.tensor()->node;
  if (index.tensor() != nullptr) return GatherRows(graph, x, index.tensor()->node);
  const Sequence* tuple = index.list();
  if (tuple == nullptr || tuple->kind() != Sequence::Kind::kTuple) {
    return SliceTensor(graph, x, {&index, 1});
  }
  return SliceTensor(graph, x, tuple->items());
}

absl::StatusOr<std::vector<Value>> Unpack(GraphBuilder& graph, const Value& value, int64_t count) {
  if (const Sequence* list = value.list(); list != nullptr && std::ssize(list->items()) == count) {
    return std::vector(list->items().begin(), list->items().end());
  }
  const TensorValue* tensor = value.tensor();
  if (tensor == nullptr || graph.shape(tensor->node).empty() ||
      graph.shape(tensor->node)[0] != count) {
    return Invalid("cannot unpack ", Describe(graph, value), " into ",
                   Count(count, "name", "names"));
  }
  std::vector<Value> parts(count);
  for (int64_t i = 0; i < count; ++i) {
    HP_RETURN_IF_ERROR(graph.meter().status());
    HP_ASSIGN_OR_RETURN(parts[i], Index(graph, value, Value(Constant(i))));
  }
  return parts;
}

bool IsTensorAttribute(absl::string_view name) {
  return name == "T" || name == "mT" || name == "shape";
}

absl::StatusOr<Value> TensorAttribute(GraphBuilder& graph, NodeId x, absl::string_view name) {
  const SymShape& shape = graph.shape(x);
  if (name == "shape") {
    std::vector<Value> sizes;
    for (const SymInt size : shape) sizes.push_back(Value::OfSize(size));
    return MakeSequence(Sequence::Kind::kTuple, sizes, graph.meter());
  }
  const size_t rank = shape.size();
  if (name == "T" && rank > 2) {
    return Invalid(".T needs at most 2 axes, not ", graph.type(x).ToString(),
                   "; .mT swaps the last two, and transpose() reorders all");
  }
  if (name == "mT" && rank < 2) {
    return Invalid(".mT needs at least 2 axes, not ", graph.type(x).ToString());
  }
  Shape order(rank);
  std::iota(order.begin(), order.end(), 0);
  if (rank >= 2) std::swap(order[rank - 2], order[rank - 1]);
  return Value::Of(graph.Permute(x, order));
}

}  // namespace halfpipe::language
