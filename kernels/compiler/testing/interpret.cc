#include "kernels/compiler/testing/interpret.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "halfpipe/half.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/literal.h"
#include "kernels/compiler/testing/fake_residents.h"
#include "kernels/compiler/testing/interpret_library.h"
#include "kernels/ops/evaluate.h"
#include "kernels/ops/rounded_table.h"
#include "kernels/tensor/visit.h"

namespace halfpipe {
namespace {

using Lanes = std::vector<Scalar>;

Scalar LoadLane(const Tensor& tensor, int64_t index) {
  switch (tensor.dtype()) {
    case DType::kI32:
      return {.integer = tensor.view<int32_t>()[index]};
    case DType::kI64:
      return {.integer = tensor.view<int64_t>()[index]};
    case DType::kU8:
    case DType::kI8:
      return {.integer = static_cast<int64_t>(tensor.ValueAt(index))};
    case DType::kF16:
    case DType::kBf16:
    case DType::kF32:
    case DType::kBool:
      break;
  }
  return {.real = static_cast<float>(tensor.ValueAt(index))};
}

bool SameLane(Scalar a, Scalar b) {
  return a.integer == b.integer && (a.real == b.real || (std::isnan(a.real) && std::isnan(b.real)));
}

bool Fits(Scalar lane, DType dtype) {
  if (const std::optional<Op> narrow = NarrowingOp(dtype))
    return SameLane(lane, Evaluate(*narrow, lane));
  if (IsByte(dtype)) return ((lane.integer + (dtype == DType::kI8 ? 128 : 0)) & ~0xff) == 0;
  return dtype != DType::kBool || lane.real == 0 || lane.real == 1;
}

// Where the layout of `node` sends its element `index`.
int64_t Locate(const Node& node, int64_t index) {
  int64_t position = node.layout.offset.hint();
  for (size_t axis = node.type.shape.size(); axis-- > 0;) {
    position += index % node.type.shape[axis].hint() * node.layout.strides[axis].hint();
    index /= node.type.shape[axis].hint();
  }
  return position;
}

template <typename Format>
Scalar LookUpAs(const Node& node, Scalar x) {
  const uint16_t bits = RoundedTable(node.op, node.type.dtype)[Format(x.real).bits()];
  return {.real = static_cast<float>(Format::FromBits(bits))};
}

Scalar LookUp(const Node& node, Scalar x) {
  return VisitHalfType(node.type.dtype, [&]<typename T>(T) { return LookUpAs<T>(node, x); });
}

bool RanksAbove(Scalar a, Scalar b) {
  if (std::isnan(a.real) || std::isnan(b.real)) return !std::isnan(b.real);
  return a.real > b.real || a.integer > b.integer;
}

class Interpreter {
 public:
  Interpreter(const Graph& graph, const std::vector<Tensor>& bindings)
      : graph_(graph), bindings_(bindings), values_(graph.nodes.size()) {}

  absl::StatusOr<std::vector<Tensor>> Run() {
    const std::vector<bool> needed = FindNeeded();
    for (size_t id = 0; id < graph_.nodes.size(); ++id) {
      if (!needed[id]) continue;
      const Node& node = graph_.nodes[id];
      HP_RETURN_IF_ERROR(Compute(node, values_[id]));
      const auto fits = [&](Scalar lane) { return Fits(lane, node.type.dtype); };
      if (node.exact && !std::ranges::all_of(values_[id], fits)) {
        return absl::InternalError(absl::StrCat("node ", id, " is not exact as it claims"));
      }
    }
    std::vector<Tensor> outputs;
    for (const Graph::Output& output : graph_.outputs) {
      HP_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(HintOf(graph_.nodes[output.node].type)));
      for (int64_t i = 0; i < tensor.elements(); ++i) {
        language::StoreLane(values_[output.node][i], i, tensor);
      }
      outputs.push_back(std::move(tensor));
    }
    return outputs;
  }

 private:
  std::vector<bool> FindNeeded() const {
    std::vector<bool> needed(graph_.nodes.size());
    for (const Graph::Output& output : graph_.outputs) needed[output.node] = true;
    for (size_t id = needed.size(); id-- > 0;) {
      if (!needed[id] || graph_.nodes[id].type.elements() == 0) continue;
      for (const NodeId operand : graph_.nodes[id].operands) needed[operand] = true;
    }
    return needed;
  }

  const Lanes& In(const Node& node, size_t operand) const {
    return values_[node.operands[operand]];
  }
  const Node& Operand(const Node& node, size_t operand) const {
    return graph_.nodes[node.operands[operand]];
  }

  absl::Status Compute(const Node& node, Lanes& out) const {
    out.resize(node.type.elements().hint());
    if (out.empty()) return absl::OkStatus();
    if (node.kind == NodeKind::kGather) return Gather(node, out);
    if (node.kind >= NodeKind::kScan) return InterpretLibraryNode(node, graph_.nodes, values_, out);
    if (node.kind == NodeKind::kConcat) {
      Concat(node, out);
    } else if (node.kind == NodeKind::kTopIndices) {
      Rank(node, out);
    } else if (node.kind == NodeKind::kAttention) {
      Attend(node, out);
    } else {
      for (int64_t i = 0; i < std::ssize(out); ++i) out[i] = Element(node, i);
    }
    return absl::OkStatus();
  }

  Scalar Element(const Node& node, int64_t i) const {
    const auto lane = [&](size_t operand) {
      return operand < node.operands.size() ? In(node, operand)[i] : Scalar{};
    };
    switch (node.kind) {
      case NodeKind::kBinding:
        return LoadLane(bindings_[node.index], i);
      case NodeKind::kLiteral:
        return LoadLane(graph_.literals[node.index], i);
      case NodeKind::kIota:
        return {.integer = i};
      case NodeKind::kView:
        return In(node, 0)[Locate(node, i)];
      case NodeKind::kContains: {
        // Ignores the filter, so that a key which it lacks shows as a difference.
        const Lanes& set = In(node, 0);
        const bool found = std::ranges::binary_search(set.begin() + std::ssize(set) / 2, set.end(),
                                                      lane(1).integer, {}, &Scalar::integer);
        return {.real = found ? 1.0F : 0.0F};
      }
      case NodeKind::kRetype:
        return lane(0);
      case NodeKind::kApply:
        return Evaluate(node.op, lane(0), lane(1), lane(2));
      case NodeKind::kLookup:
        return LookUp(node, lane(0));
      case NodeKind::kProduct:
        return Dot(node, i);
      case NodeKind::kReduce:
        return Reduce(node, i);
      case NodeKind::kTopValues: {
        const Node& ranking = Operand(node, 0);
        const int64_t row = i / node.type.shape.back().hint();
        return In(ranking, 0)[row * Operand(ranking, 0).type.shape.back().hint() + lane(0).integer];
      }
      case NodeKind::kConstant:
        return ScalarOf(node.constant.hint(), LaneOf(node.type.dtype));
      case NodeKind::kGather:
      case NodeKind::kConcat:
      case NodeKind::kAttention:
      case NodeKind::kTopIndices:
      case NodeKind::kScan:
      case NodeKind::kSort:
      case NodeKind::kArgsort:
      case NodeKind::kScatter:
      case NodeKind::kConv:
      case NodeKind::kPool:
        break;  // Compute() handles these a whole node at a time.
    }
    HP_UNREACHABLE();
  }

  Scalar Dot(const Node& node, int64_t i) const {
    const int64_t rows = node.type.shape[node.type.shape.size() - 2].hint();
    const int64_t columns = node.type.shape.back().hint();
    const int64_t depth = Operand(node, 0).type.shape.back().hint();
    const Scalar* left = &In(node, 0)[i / columns * depth];
    const Scalar* right = &In(node, 1)[i / (rows * columns) * depth * columns + i % columns];
    double sum = 0;
    for (int64_t k = 0; k < depth; ++k) sum += double{left[k].real} * right[k * columns].real;
    return {.real = static_cast<float>(sum)};
  }

  Scalar Reduce(const Node& node, int64_t row) const {
    const int64_t length = std::ssize(In(node, 0)) / node.type.elements().hint();
    const Scalar* first = &In(node, 0)[row * length];
    if (node.op == Op::kAdd) {
      const auto add = [](double sum, Scalar lane) { return sum + lane.real; };
      return {.real = static_cast<float>(std::accumulate(first, first + length, 0.0, add))};
    }
    return std::accumulate(first + 1, first + length, *first,
                           [&](Scalar a, Scalar b) { return Evaluate(node.op, a, b); });
  }

  absl::Status Gather(const Node& node, Lanes& out) const {
    for (int64_t i = 0; i < std::ssize(out); ++i) {
      const int64_t index = In(node, 1)[i].integer;
      if (index < -node.index_limit.hint() || index >= node.index_limit.hint()) {
        return absl::OutOfRangeError(absl::StrCat("index ", index, " is outside a table of length ",
                                                  node.index_limit.hint()));
      }
      const int64_t row = index < 0 ? index + node.index_limit.hint() : index;
      out[i] = In(node, 0)[Locate(node, i) + row * node.index_stride.hint()];
    }
    return absl::OkStatus();
  }

  void Concat(const Node& node, Lanes& out) const {
    const Shape shape = HintOf(node.type.shape);
    const int64_t blocks = ElementCount(Shape(shape.begin(), shape.begin() + node.index));
    auto next = out.begin();
    for (int64_t block = 0; block < blocks; ++block) {
      for (const NodeId part : node.operands) {
        const int64_t length = std::ssize(values_[part]) / blocks;
        next = std::copy_n(values_[part].begin() + block * length, length, next);
      }
    }
  }

  // One query's scaled scores, with -inf for each key that is hidden from it.
  std::vector<double> Scores(const Node& node, int64_t row) const {
    const int64_t queries = node.type.shape.rbegin()[1].hint();
    const int64_t keys = Operand(node, 1).type.shape.rbegin()[1].hint();
    const int64_t depth = Operand(node, 0).type.shape.back().hint();
    const int64_t seen = node.index != 0 ? row % queries + 1 + keys - queries : keys;
    const bool has_mask = node.operands.size() > 3;
    const bool is_bias = has_mask && IsFloat(Operand(node, 3).type.dtype);
    const Scalar* query = &In(node, 0)[row * depth];
    std::vector<double> scores(keys, -std::numeric_limits<double>::infinity());
    for (int64_t t = 0; t < seen; ++t) {
      const float mask = has_mask ? In(node, 3)[row * keys + t].real : 1;
      if (!is_bias && mask == 0) continue;
      const Scalar* key = &In(node, 1)[(row / queries * keys + t) * depth];
      double sum = 0;
      for (int64_t d = 0; d < depth; ++d) sum += double{query[d].real} * key[d].real;
      scores[t] = sum * ScalarOf(node.constant.hint(), Lane::kFloat).real + (is_bias ? mask : 0);
    }
    return scores;
  }

  // softmax(scores) @ values, where a query that sees no key gives zeros.
  void Attend(const Node& node, Lanes& out) const {
    const int64_t queries = node.type.shape.rbegin()[1].hint();
    const int64_t width = node.type.shape.back().hint();
    for (int64_t row = 0; row < std::ssize(out) / width; ++row) {
      const std::vector<double> scores = Scores(node, row);
      const double peak = std::max(std::ranges::max(scores), std::numeric_limits<double>::lowest());
      const Scalar* values = &In(node, 2)[row / queries * std::ssize(scores) * width];
      std::vector<double> sums(width);
      double total = 0;
      for (int64_t t = 0; t < std::ssize(scores); ++t) {
        if (scores[t] == -std::numeric_limits<double>::infinity()) continue;
        const double weight = std::exp(scores[t] - peak);
        total += weight;
        for (int64_t e = 0; e < width; ++e) sums[e] += weight * values[t * width + e].real;
      }
      for (int64_t e = 0; e < width; ++e) {
        out[row * width + e].real = total == 0 ? 0 : static_cast<float>(sums[e] / total);
      }
    }
  }

  void Rank(const Node& node, Lanes& out) const {
    const int64_t k = node.type.shape.back().hint();
    std::vector<int64_t> order(Operand(node, 0).type.shape.back().hint());
    for (int64_t row = 0; row < std::ssize(out) / k; ++row) {
      const Scalar* lanes = &In(node, 0)[row * order.size()];
      std::iota(order.begin(), order.end(), 0);
      std::ranges::sort(order, [&](int64_t a, int64_t b) {
        return RanksAbove(lanes[a], lanes[b]) || (a < b && !RanksAbove(lanes[b], lanes[a]));
      });
      for (int64_t i = 0; i < k; ++i) out[row * k + i].integer = order[i];
    }
  }

  const Graph& graph_;
  const std::vector<Tensor>& bindings_;
  std::vector<Lanes> values_;
};

}  // namespace

absl::StatusOr<std::vector<Tensor>> Interpret(const Graph& graph,
                                              const std::vector<Tensor>& bindings) {
  HP_RETURN_IF_ERROR(CheckGraph(graph));
  if (!std::ranges::equal(graph.bindings, bindings, {}, &Binding::type, &Tensor::type)) {
    return absl::InvalidArgumentError("the tensors do not match the graph's bindings");
  }
  return Interpreter(graph, bindings).Run();
}

InputTypes TypesOf(const NamedTensors& tensors) {
  InputTypes types;
  for (const auto& [name, tensor] : tensors) types.emplace(name, tensor.type());
  return types;
}

std::vector<Tensor> BindTensors(const std::vector<Binding>& bindings, const NamedTensors& inputs,
                                const NamedTensors& residents) {
  std::vector<Tensor> tensors;
  tensors.reserve(bindings.size());
  for (const Binding& binding : bindings) {
    tensors.push_back((binding.resident ? residents : inputs).at(binding.name));
  }
  return tensors;
}

absl::StatusOr<NamedTensors> InterpretProgram(absl::string_view text, const NamedTensors& inputs,
                                              const NamedTensors& residents) {
  HP_ASSIGN_OR_RETURN(const Graph graph,
                      Compile(text, TypesOf(inputs), FakeResidents(TypesOf(residents))));
  HP_ASSIGN_OR_RETURN(const std::vector<Tensor> outputs,
                      Interpret(graph, BindTensors(graph.bindings, inputs, residents)));
  NamedTensors named;
  for (size_t i = 0; i < outputs.size(); ++i) named.emplace(graph.outputs[i].name, outputs[i]);
  return named;
}

std::string FirstDifference(const Tensor& got, const Tensor& want) {
  if (got.type() != want.type()) {
    return absl::StrCat("got ", got.type().ToString(), " for ", want.type().ToString());
  }
  const auto text = [&](Scalar lane) {
    return IsInteger(got.dtype()) ? absl::StrCat(lane.integer) : absl::StrFormat("%.9g", lane.real);
  };
  for (int64_t i = 0; i < got.elements(); ++i) {
    if (SameLane(LoadLane(got, i), LoadLane(want, i))) continue;
    return absl::StrCat("element ", i, " of ", got.type().ToString(), " is ",
                        text(LoadLane(got, i)), ", not ", text(LoadLane(want, i)));
  }
  return "";
}

}  // namespace halfpipe
