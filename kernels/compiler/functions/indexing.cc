#include "kernels/compiler/functions/indexing.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <span>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/elementwise.h"
#include "kernels/compiler/functions/python_values.h"
#include "kernels/compiler/syntax/diagnostics.h"

namespace halfpipe::language {
namespace {

bool IsSlice(const Value& value) { return value.sequence() != nullptr && value.list() == nullptr; }

bool IsArray(const Value& value) { return value.tensor() != nullptr || value.list() != nullptr; }

// The positions that a slice picks from `size` items, by Python's rules.
absl::StatusOr<SymRange> ResolveSlice(const GraphBuilder& graph, const Value& slice, SymInt size) {
  const std::span<const Value> parts = slice.sequence()->items();
  for (const Value& part : parts) {
    if (part.tensor() != nullptr) {
      return Invalid("a slice's bound must be an integer constant, not ", Describe(graph, part),
                     ", or its size would depend on data; for n items, write x[start + arange(n)]");
    }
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
    if (item.is_none() || item.is_ellipsis()) continue;
    if (!item.is_integer() && !IsSlice(item) && !IsArray(item)) {
      return WrongKind(graph, item, "an index", "an integer, a slice, a tensor, None or '...'");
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

// An integer tensor that indexes one axis.
struct AxisIndex {
  size_t axis = 0;
  NodeId ids = 0;
};

absl::StatusOr<NodeId> ToAxisIndex(GraphBuilder& graph, NodeId x, const Value& item) {
  HP_ASSIGN_OR_RETURN(const NodeId ids, ToIndices(graph, item, "an index"));
  if (IsInteger(graph.dtype(ids))) return ids;
  return Invalid("cannot index ", graph.type(x).ToString(), " with ", graph.type(ids).ToString(),
                 ": ",
                 graph.dtype(ids) == DType::kBool
                     ? "the result's size would depend on data; where(mask, a, b) chooses elements "
                       "and keeps the shape"
                     : "indices must be integers, as in i64(ids)");
}

// Gathers from the view of `x` that the other items of an index give. The axes of the `indices`,
// broadcast together, go in at axis `place` of that view.
absl::StatusOr<Value> GatherFromView(GraphBuilder& graph, NodeId x, SymShape shape,
                                     SymLayout layout, std::span<const AxisIndex> indices,
                                     size_t place) {
  const SymShape& sizes = graph.shape(x);
  const auto refuse = [&](const auto&... why) {
    std::string with;
    for (const AxisIndex& index : indices) {
      absl::StrAppend(&with, with.empty() ? " with " : " and ", graph.type(index.ids).ToString());
    }
    return Invalid("cannot index ", graph.type(x).ToString(), with, ": ", why...);
  };
  std::optional<SymShape> common = graph.shape(indices[0].ids);
  for (const AxisIndex& index : indices.subspan(1)) {
    common = BroadcastShapes(*common, graph.shape(index.ids));
    if (!common) return refuse("the indices do not broadcast");
  }
  shape.insert(shape.begin() + place, common->begin(), common->end());
  layout.strides.insert(layout.strides.begin() + place, common->size(), 0);
  if (const absl::Status fits = CheckShape(shape); !fits.ok()) return refuse(fits.message());

  // Several indices become one, into all the axes from the first that they index to the last.
  const size_t last = indices.back().axis;
  const auto elements = [&](size_t begin, size_t end) {
    return ElementCount(SymShape(sizes.begin() + begin, sizes.begin() + end));
  };
  NodeId flat = indices[0].ids;
  SymInt limit = indices.size() == 1 ? sizes[last] : 1;
  for (size_t i = 0; indices.size() > 1 && i < indices.size(); ++i) {
    const auto [axis, ids] = indices[i];
    const SymInt step = elements(axis + 1, last + 1);
    NodeId term = graph.CheckedIndices(ids, sizes[axis]);
    if (axis != last) {
      term = graph.Apply(Op::kIntMultiply, DType::kI64,
                         {term, graph.FillWithBits(graph.type(term), step)});
    }
    term = graph.Broadcast(term, *common);
    flat = i == 0 ? term : graph.Apply(Op::kIntAdd, DType::kI64, {flat, term});
    limit += Max(sizes[axis] - 1, 0) * step;
  }
  SymLayout per_index = DenseLayout(*common);
  per_index.strides.insert(per_index.strides.begin(), place, 0);
  per_index.strides.resize(shape.size(), 0);
  return Value::Of(graph.Gather(x, graph.View(flat, shape, std::move(per_index)), std::move(layout),
                                limit == 1 ? 0 : elements(last + 1, sizes.size()), limit));
}

// As in NumPy, the axes of the index tensors take their place if they are next to each other, and
// otherwise come first. Beside a tensor, an integer counts as one.
bool AreAdjacent(std::span<const Value> items) {
  const auto is_advanced = [](const Value& item) { return IsArray(item) || item.is_integer(); };
  const auto first = std::ranges::find_if(items, is_advanced);
  return std::none_of(std::find_if_not(first, items.end(), is_advanced), items.end(), is_advanced);
}

absl::StatusOr<Value> IndexTensor(GraphBuilder& graph, NodeId x, std::span<const Value> items) {
  HP_ASSIGN_OR_RETURN(const size_t unindexed, CountUnindexedAxes(graph, x, items));
  const SymShape& sizes = graph.shape(x);
  const SymShape strides = DenseLayout(sizes).strides;
  SymShape shape;
  SymLayout layout;
  std::vector<AxisIndex> indices;
  size_t place = 0;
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
    } else if (IsArray(item)) {
      HP_ASSIGN_OR_RETURN(const NodeId ids, ToAxisIndex(graph, x, item));
      indices.push_back({axis++, ids});
      place = shape.size();
    } else if (const auto position = ResolvePosition(item.integer(), sizes[axis])) {
      layout.offset += *position * strides[axis++];
    } else {
      return Invalid("index ", item.integer().hint(), " is out of range for axis ", axis, " of ",
                     graph.type(x).ToString());
    }
  }
  while (axis < sizes.size()) take(0, sizes[axis], 1);
  if (!indices.empty()) {
    return GatherFromView(graph, x, std::move(shape), std::move(layout), indices,
                          AreAdjacent(items) ? place : 0);
  }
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
  const Sequence* tuple = index.list();
  if (tuple == nullptr || tuple->kind() != Sequence::Kind::kTuple) {
    return IndexTensor(graph, x, {&index, 1});
  }
  return IndexTensor(graph, x, tuple->items());
}

absl::StatusOr<Value> Unpack(GraphBuilder& graph, const Value& value, int64_t count) {
  const absl::StatusOr<SymInt> length = LengthOf(graph, value);
  if (!length.ok() || *length != count) {
    return Invalid("cannot unpack ", Describe(graph, value), " into ",
                   Count(count, "name", "names"));
  }
  return value.list() != nullptr ? value : ItemsOf(graph, value, Sequence::Kind::kTuple);
}

bool IsReservedAttribute(absl::string_view name) {
  return name == "T" || name == "mT" || name == "shape";
}

bool IsTensorAttribute(absl::string_view name) {
  return IsReservedAttribute(name) || name == "ndim" || name == "size" || name == "dtype";
}

absl::StatusOr<Value> TensorAttribute(GraphBuilder& graph, NodeId x, absl::string_view name) {
  const SymShape& shape = graph.shape(x);
  if (name == "ndim") return Value::OfSize(std::ssize(shape));
  if (name == "size") return Value::OfSize(ElementCount(shape));
  if (name == "dtype") return Value(graph.dtype(x));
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
