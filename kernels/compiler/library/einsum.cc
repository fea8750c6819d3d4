// Each operand first loses what only it has: its diagonals are taken, and its own labels summed.
// Operands are then multiplied two at a time. The order of those products follows from the labels
// and never from the sizes, so that a row's bits do not depend on the size of its batch.
#include "kernels/compiler/library/einsum.h"

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/elementwise.h"
#include "kernels/compiler/functions/matmul.h"
#include "kernels/compiler/library/reductions.h"
#include "kernels/compiler/syntax/diagnostics.h"
#include "kernels/compiler/syntax/fixed_limits.h"

namespace halfpipe::language {
namespace {

// One character for each axis. The axes under `...` are labelled with the last of these digits.
using Labels = std::string;
constexpr absl::string_view kBroadcastLabels = "76543210";
static_assert(kBroadcastLabels.size() == kMaxRank);

bool HasLabel(absl::string_view labels, char label) { return absl::StrContains(labels, label); }

template <typename Test>
Labels LabelsWhere(absl::string_view labels, Test test) {
  Labels kept;
  for (const char label : labels) {
    if (!HasLabel(kept, label) && test(label)) kept += label;
  }
  return kept;
}

// How many letters a subscript has, beside any `...`.
absl::StatusOr<size_t> CountLetters(absl::string_view subscript) {
  std::string letters(subscript);
  if (const size_t dots = letters.find("..."); dots != std::string::npos) letters.erase(dots, 3);
  if (std::ranges::all_of(letters, absl::ascii_isalpha)) return letters.size();
  return Invalid(Quote(subscript), " may hold only letters and one '...'");
}

Labels WithoutEllipsis(absl::string_view subscript, size_t axes) {
  return absl::StrReplaceAll(subscript, {{"...", kBroadcastLabels.substr(kMaxRank - axes)}});
}

class Contraction {
 public:
  explicit Contraction(GraphBuilder& graph) : graph_(graph) {}

  absl::StatusOr<NodeId> Run(absl::string_view subscripts, std::span<const Value> operands) {
    HP_RETURN_IF_ERROR(Read(absl::StrReplaceAll(subscripts, {{" ", ""}}), operands));
    dtype_ = CommonType(graph_, operands);
    for (Factor& factor : factors_) factor = Distinct(factor);
    for (size_t i = 0; i < factors_.size(); ++i) {
      HP_RETURN_IF_ERROR(SumOwnLabels(i));
    }
    while (factors_.size() > 1) HP_RETURN_IF_ERROR(MultiplyBestPair());
    const NodeId result = Arranged(factors_[0], output_);
    return IsFloat(dtype_) ? graph_.Promote(result, dtype_) : graph_.Cast(result, dtype_);
  }

 private:
  struct Factor {
    NodeId node = 0;
    Labels labels;
  };

  absl::Status Read(const std::string& subscripts, std::span<const Value> operands) {
    const std::vector<std::string> sides = absl::StrSplit(subscripts, "->");
    if (sides.size() != 2) return Invalid("the subscripts need one '->', as in 'ij,jk->ik'");
    const std::vector<std::string> inputs = absl::StrSplit(sides[0], ',');
    if (inputs.size() != operands.size()) {
      return Invalid("the subscripts are for ", Count(inputs.size(), "operand", "operands"));
    }
    size_t broadcast_axes = 0;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const NodeId node = operands[i].tensor()->node;
      const size_t rank = graph_.shape(node).size();
      HP_ASSIGN_OR_RETURN(const size_t letters, CountLetters(inputs[i]));
      if (letters > rank || (letters < rank && letters == inputs[i].size())) {
        return Invalid(Quote(inputs[i]), " does not label the ", Count(rank, "axis", "axes"),
                       " of ", graph_.type(node).ToString());
      }
      broadcast_axes = std::max(broadcast_axes, rank - letters);
      factors_.push_back({node, WithoutEllipsis(inputs[i], rank - letters)});
      HP_RETURN_IF_ERROR(NoteSizes(factors_.back()));
    }
    HP_ASSIGN_OR_RETURN(const size_t letters, CountLetters(sides[1]));
    if (broadcast_axes > 0 && letters == sides[1].size()) {
      return Invalid("the output needs '...' too");
    }
    output_ = WithoutEllipsis(sides[1], broadcast_axes);
    if (LabelsWhere(output_, [&](char label) { return sizes_.contains(label); }) != output_) {
      return Invalid("each label of the output must stand once there, and in some operand");
    }
    return CheckShape(SizesOf(output_));
  }

  // As in NumPy, an axis of size 1 broadcasts, but not within one operand.
  absl::Status NoteSizes(const Factor& factor) {
    const SymShape& shape = graph_.shape(factor.node);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const char label = factor.labels[axis];
      SymInt& size = sizes_.try_emplace(label, shape[axis]).first->second;
      const bool is_first = factor.labels.find(label) == axis;
      if (is_first && size == 1) size = shape[axis];
      if (is_first ? size == shape[axis] || shape[axis] == 1
                   : shape[axis] == shape[factor.labels.find(label)]) {
        continue;
      }
      return Invalid(absl::ascii_isalpha(label) ? Quote({&label, 1}) : "an axis of '...'",
                     " has the sizes ", (is_first ? size : shape[factor.labels.find(label)]).hint(),
                     " and ", shape[axis].hint());
    }
    return absl::OkStatus();
  }

  SymShape SizesOf(absl::string_view labels) const {
    SymShape shape;
    for (const char label : labels) shape.push_back(sizes_.at(label));
    return shape;
  }

  // A view with one axis for each of `labels`, which runs along all the factor's axes of that
  // label.
  NodeId Arranged(const Factor& factor, absl::string_view labels) const {
    const SymShape strides = DenseLayout(graph_.shape(factor.node)).strides;
    SymLayout layout{0, SymShape(labels.size(), 0)};
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      const size_t place = labels.find(factor.labels[axis]);
      if (place != absl::string_view::npos) layout.strides[place] += strides[axis];
    }
    return graph_.View(factor.node, SizesOf(labels), std::move(layout));
  }

  // Takes diagonals, drops the axes that only broadcast, and rounds as `@` does.
  Factor Distinct(const Factor& factor) const {
    const Labels labels = LabelsWhere(factor.labels, [&](char label) {
      return graph_.shape(factor.node)[factor.labels.find(label)] == sizes_.at(label);
    });
    const NodeId node = Arranged(factor, labels);
    return {factors_.size() > 1 ? graph_.Round(node) : node, labels};
  }

  // Whether the output has the label, or any factor besides these two.
  bool IsNeededBeyond(size_t a, size_t b, char label) const {
    for (size_t i = 0; i < factors_.size(); ++i) {
      if (i != a && i != b && HasLabel(factors_[i].labels, label)) return true;
    }
    return HasLabel(output_, label);
  }

  // A partial result is not rounded to 16 bits before the next product.
  NodeId Widened(NodeId x) const {
    return IsFloat(graph_.dtype(x)) ? graph_.Promote(x, DType::kF32) : x;
  }

  absl::StatusOr<Factor> SumOver(const Factor& factor, const Labels& summed) const {
    if (summed.empty()) return factor;
    const Labels kept =
        LabelsWhere(factor.labels, [&](char label) { return !HasLabel(summed, label); });
    NodeId x = Arranged(factor, kept + summed);
    if (IsFloat(dtype_)) x = graph_.Promote(x, DType::kF32);
    HP_ASSIGN_OR_RETURN(const NodeId sums, SumLastAxes(graph_, x, summed.size()));
    return Factor{sums, kept};
  }

  absl::Status SumOwnLabels(size_t i) {
    const auto is_own = [&](char label) { return !IsNeededBeyond(i, i, label); };
    HP_ASSIGN_OR_RETURN(factors_[i], SumOver(factors_[i], LabelsWhere(factors_[i].labels, is_own)));
    return absl::OkStatus();
  }

  // The best pair leaves the fewest axes. Of those it is the first that sums the most.
  absl::Status MultiplyBestPair() {
    constexpr int64_t kNanosecondsPerPair = 5000;
    std::array<int64_t, 4> best = {};
    for (size_t b = 1; b < factors_.size(); ++b) {
      for (size_t a = 0; a < b; ++a) {
        HP_RETURN_IF_ERROR(graph_.meter().Spend(kNanosecondsPerPair));
        const Labels all = factors_[a].labels + factors_[b].labels;
        const auto is_kept = [&](char label) { return IsNeededBeyond(a, b, label); };
        const std::array<int64_t, 4> score = {std::ssize(LabelsWhere(all, is_kept)),
                                              -std::ssize(all), static_cast<int64_t>(b),
                                              static_cast<int64_t>(a)};
        if (b == 1 || score < best) best = score;
      }
    }
    HP_ASSIGN_OR_RETURN(Factor product, Multiply(best[3], best[2]));
    factors_[best[3]] = {Widened(product.node), std::move(product.labels)};
    factors_.erase(factors_.begin() + best[2]);
    return absl::OkStatus();
  }

  absl::StatusOr<Factor> Multiply(size_t first, size_t second) const {
    const Factor& a = factors_[first];
    const Factor& b = factors_[second];
    const auto in_a = [&](char label) { return HasLabel(a.labels, label); };
    const auto in_b = [&](char label) { return HasLabel(b.labels, label); };
    const auto is_kept = [&](char label) { return IsNeededBeyond(first, second, label); };
    const Labels batch =
        LabelsWhere(a.labels, [&](char label) { return in_b(label) && is_kept(label); });
    const Labels depth = LabelsWhere(a.labels, std::not_fn(is_kept));
    const Labels rows = LabelsWhere(a.labels, std::not_fn(in_b));
    const Labels columns = LabelsWhere(b.labels, std::not_fn(in_a));
    const Labels kept = batch + rows + columns;
    HP_RETURN_IF_ERROR(CheckShape(SizesOf(kept)));

    // With no matrix in it, this is elementwise work and a sum, which fuse with their neighbours.
    if (depth.empty() || (rows.empty() && columns.empty())) {
      const Labels all = (factors_.size() == 2 ? output_ : kept) + depth;
      const auto spread = [&](const Factor& factor) {
        const NodeId view = Arranged(factor, all);
        return Value::Of(graph_.Promote(view, IsFloat(dtype_) ? DType::kF32 : DType::kI64));
      };
      HP_ASSIGN_OR_RETURN(const Value terms,
                          Elementwise(graph_, Op::kMultiply, std::array{spread(a), spread(b)}));
      return SumOver({terms.tensor()->node, all}, depth);
    }
    const auto matrices = [&](const Factor& factor, const Labels& down, const Labels& across) {
      SymShape shape = SizesOf(batch);
      if (shape.size() + 2 > kMaxRank) shape = {ElementCount(shape)};
      shape.insert(shape.end(), {ElementCount(SizesOf(down)), ElementCount(SizesOf(across))});
      const NodeId view = graph_.Reshape(Arranged(factor, batch + down + across), shape);
      const bool is_float = IsFloat(graph_.dtype(a.node)) || IsFloat(graph_.dtype(b.node));
      return Value::Of(is_float ? view : graph_.Promote(view, DType::kI64));
    };
    HP_ASSIGN_OR_RETURN(const Value product,
                        Matmul(graph_, matrices(a, rows, depth), matrices(b, depth, columns)));
    return Factor{graph_.Reshape(product.tensor()->node, SizesOf(kept)), kept};
  }

  GraphBuilder& graph_;
  DType dtype_ = DType::kF32;
  std::vector<Factor> factors_;
  Labels output_;
  std::map<char, SymInt> sizes_;
};

}  // namespace

absl::StatusOr<Value> Einsum(GraphBuilder& graph, Arguments arguments) {
  const Text* subscripts = arguments[0].text();
  if (subscripts == nullptr) {
    return WrongKind(graph, arguments[0], "the first argument", "a string, such as 'ij,jk->ik'");
  }
  const std::span<const Value> written = arguments[1].list()->items();
  if (written.empty() || written.size() > kMaxEinsumOperands) {
    return Invalid("it takes 1 to ", kMaxEinsumOperands, " operands, not ", written.size());
  }
  std::vector<Value> operands;
  std::vector<std::string> types;
  for (const Value& each : written) {
    HP_ASSIGN_OR_RETURN(const NodeId node, ToTensor(graph, each, "an operand"));
    operands.push_back(Value::Of(node));
    types.push_back(graph.type(node).ToString());
  }
  const absl::StatusOr<NodeId> result = Contraction(graph).Run(subscripts->characters, operands);
  if (result.ok()) return Value::Of(*result);
  return Invalid("cannot apply ", Quote(subscripts->characters, 100), " to ",
                 absl::StrJoin(types, " and ").substr(0, 400), ": ", result.status().message());
}

}  // namespace halfpipe::language
