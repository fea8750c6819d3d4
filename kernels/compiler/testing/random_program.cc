#include "kernels/compiler/testing/random_program.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <limits>
#include <numeric>
#include <random>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "kernels/compiler/functions/elementwise.h"
#include "kernels/compiler/testing/fake_residents.h"

namespace halfpipe {
namespace {

using absl::StrCat;

std::string ToString(const Shape& shape) { return StrCat("[", absl::StrJoin(shape, ", "), "]"); }

constexpr double kAnything = std::numeric_limits<double>::infinity();
// Whole numbers stay finite up to here when they are rounded to f16.
constexpr double kLargestBound = 30'000;
// Sums of whole numbers are exact in any order up to here.
constexpr double kLargestSum = 1 << 23;
constexpr double kInputBound = 4;

struct Term {
  std::string text;
  // If finite, every element is a whole number of at most this size.
  double bound = kAnything;
  // Known for variables only.
  TensorType type;
};

class Generator {
 public:
  Generator(uint64_t seed, const RandomProgramOptions& options)
      : random_(seed), options_(options) {}

  RandomProgram Run() {
    for (const int64_t wanted = 1 + Below(options_.max_statements); statements_ < wanted;) {
      if (variables_.empty() || OneIn(8)) variables_.push_back(Input(AnyType(), AnyShape()));
      Try(Statement(Recent()));
    }
    std::set<std::string> outputs = {variables_.back().text};
    while (OneIn(2)) outputs.insert(Any().text);
    for (const Term& variable : variables_) {
      // Most of what no statement reads is an output, and the rest is dead code.
      const bool read = program_.text.find(variable.text) != program_.text.rfind(variable.text);
      if (!read && !OneIn(4)) outputs.insert(variable.text);
    }
    program_.text += "return " + absl::StrJoin(outputs, ", ");
    std::erase_if(program_.inputs, [&](const auto& input) {
      return !absl::StrContains(program_.text, input.first);
    });
    return std::move(program_);
  }

 private:
  int64_t Below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }
  bool OneIn(int64_t n) { return Below(n) == 0; }
  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[Below(std::ssize(choices))];
  }

  int64_t AnySize() {
    if (OneIn(40)) return 0;
    return OneIn(8) ? 1 : 1 + Below(options_.max_size);
  }
  Shape AnyShape() {
    Shape shape(Pick({0, 1, 1, 2, 2, 2, 2, 3, 3, 4}));
    for (int64_t& size : shape) size = AnySize();
    return shape;
  }
  DType AnyFloat() { return Pick({DType::kF16, DType::kF16, DType::kBf16, DType::kF32}); }
  DType AnyByte() { return Pick({DType::kU8, DType::kI8}); }
  DType AnyType() {
    return OneIn(3) ? Pick({DType::kI32, DType::kI64, DType::kBool, AnyByte()}) : AnyFloat();
  }
  int64_t AnyAxis(const Term& x) { return Below(std::ssize(x.type.shape)); }
  Term Any() { return variables_[Below(std::ssize(variables_))]; }
  Term Recent() { return OneIn(3) ? Any() : variables_.back(); }

  double AnyElement(DType dtype, bool whole) {
    if (dtype == DType::kBool) return static_cast<double>(Below(2));
    if (dtype == DType::kU8) return static_cast<double>(Below(whole ? 5 : 256));
    if (whole) return static_cast<double>(Below(9)) - kInputBound;
    if (dtype == DType::kI8) return static_cast<double>(Below(256)) - 128;
    if (IsInteger(dtype)) return static_cast<double>(Below(int64_t{1} << 32)) - 0x1p31;
    if (OneIn(200)) return Pick({kAnything, -kAnything, std::nan(""), 6e4, 1e-7});
    return static_cast<double>(Below(1 << 24)) * 0x1p-21 - 4;
  }

  // Elements past the limit are left out, since Try() refuses whatever reads such an input.
  Term Input(DType dtype, Shape shape, bool whole) {
    const TensorType type{dtype, std::move(shape)};
    // The underscore keeps one name from being the start of another.
    const std::string name = StrCat("in", types_.size(), "_");
    types_[name] = type;
    if (type.elements() <= options_.max_elements) {
      std::vector<double> values(type.elements());
      for (double& value : values) value = AnyElement(dtype, whole);
      program_.inputs[name] = Tensor::FromValues(type, values).value();
    }
    return {name, whole ? kInputBound : kAnything, type};
  }
  Term Input(DType dtype, Shape shape) {
    while (ElementCount(shape) > options_.max_elements) {
      *std::ranges::max_element(shape) /= 2;
    }
    return Input(dtype, std::move(shape), OneIn(2));
  }

  // A constant, a variable or a new input that broadcasts with `x`.
  Term Partner(const Term& x) {
    if (OneIn(5)) {
      return Pick<Term>({{"2", 2}, {"-1", 1}, {"3.0", 3}, {"0.1"}, {"1.7"}, {"True", 1}});
    }
    for (int attempt = 0; attempt < 2; ++attempt) {
      Term other = Any();
      if (language::BroadcastShapes(SymType::Of(x.type).shape, SymType::Of(other.type).shape))
        return other;
    }
    Shape shape = x.type.shape;
    if (!shape.empty() && OneIn(2)) shape.erase(shape.begin(), shape.begin() + AnyAxis(x));
    for (int64_t& size : shape) {
      if (OneIn(4)) size = size == 1 ? AnySize() : 1;
    }
    return Input(OneIn(2) ? x.type.dtype : AnyType(), shape);
  }

  // `x`, or if need be something made from it, as floats that are whole and at most `bound`.
  Term Summable(const Term& x, double bound) {
    Term floats = x;
    if (!IsFloat(x.type.dtype)) floats.text = StrCat(DTypeName(AnyFloat()), "(", x.text, ")");
    if (x.bound <= bound) return floats;
    return {StrCat("clip(round(where(isnan(", floats.text, "), 1, ", floats.text, ")), -4, 4)"), 4};
  }

  // Indices from -limit to limit - 1: a new input, or computed from one.
  std::string Indices(const Shape& shape, int64_t limit) {
    const Term source = Input(Pick({DType::kI32, DType::kI64, AnyByte()}), shape, /*whole=*/true);
    if (limit > static_cast<int64_t>(kInputBound) && OneIn(2)) return source.text;
    return StrCat("clip(", source.text, " * ", 1 + limit / 4, ", ", -limit, ", ", limit - 1, ")");
  }

  Term Statement(const Term& x) {
    using Maker = Term (Generator::*)(const Term&);
    if (x.type.shape.empty() || OneIn(3)) return OneIn(6) ? Reshape(x) : Elementwise(x);
    const auto maker = Pick<Maker>({&Generator::Slice, &Generator::Slice, &Generator::Transpose,
                                    &Generator::Reshape, &Generator::Gather, &Generator::Concat,
                                    &Generator::Product, &Generator::Product, &Generator::Product,
                                    &Generator::Reduce, &Generator::Reduce, &Generator::RowWise,
                                    &Generator::TopK, &Generator::Generate, &Generator::AlongAxis,
                                    &Generator::Scatter, &Generator::Slide, &Generator::Library});
    return (this->*maker)(x);
  }

  // Nothing is divided by a value that may be zero, whose sign would then show.
  Term Elementwise(const Term& x) {
    const Term y = Partner(x);
    const double sum = x.bound + y.bound;
    const double larger = std::max(x.bound, y.bound);
    Term form = Pick<Term>({
        {"$x + $y", sum},
        {"$y - $x", sum},
        {"$x * $y", x.bound * y.bound},
        {"$x * $y + $x", x.bound * y.bound + x.bound},
        {"fma($x, $y, $x)", x.bound * y.bound + x.bound},
        {"$y / (abs($x) + 0.3)"},
        {"sqrt(abs($x)) - $y"},
        {"sqrt(abs($x))"},
        {"-$x", x.bound},
        {"relu($x - $y)", sum},
        {"maximum($x, $y)", larger},
        {"minimum($y, $x)", larger},
        {"clip($x, -2, 3)", std::max(x.bound, 3.0)},
        {"floor($x) + ceil($y)", sum},
        {"round($x) - trunc($y)", sum},
        {"where($x < $y, $x, $y)", larger},
        {"where($x, $y, -inf)"},
        {"($x >= $y) & ~($x == 1) | ($x != $x)", 1},
        {"isnan($x) | isinf($x * $y) | ~isfinite($x)", 1},
        {"f16($x)", x.bound},
        {"bf16($x + $y)", sum},
        {"f32($x)", x.bound},
        {"i32($x)", x.bound},
        {"i64($x * $y)", x.bound * y.bound},
        {"bool($x)", 1},
        {"u8($x)", 255},
        {"i8($x * $y)", 128},
    });
    form.text = absl::StrReplaceAll(form.text, {{"$x", x.text}, {"$y", y.text}});
    return form;
  }

  Term Slice(const Term& x) {
    const auto bound = [&](int64_t size) {
      return OneIn(2) ? "" : StrCat(Below(2 * size + 3) - size - 1);
    };
    std::vector<std::string> items;
    const bool from_end = OneIn(4);
    const int64_t count = 1 + AnyAxis(x);
    if (from_end) items.emplace_back("...");
    for (int64_t i = 0; i < count; ++i) {
      const int64_t size = x.type.shape[from_end ? x.type.shape.size() - count + i : i];
      if (OneIn(8)) items.emplace_back("None");
      if (size > 0 && OneIn(5)) {
        items.push_back(StrCat(Below(2 * size) - size));
      } else if (OneIn(6)) {
        const std::string start = bound(size);
        items.push_back(StrCat(start, ":", bound(size)));
      } else {
        items.emplace_back(Pick({":", ":", "1:", ":-1", "::2", "::-1", "1::3", "-2::-2"}));
      }
    }
    return {StrCat(x.text, "[", absl::StrJoin(items, ", "), "]"), x.bound};
  }

  void Shuffle(Shape& items) {
    for (int64_t i = std::ssize(items); i > 1; --i) std::swap(items[i - 1], items[Below(i)]);
  }

  Term Transpose(const Term& x) {
    if (OneIn(2)) return {x.text + (x.type.shape.size() > 2 ? ".mT" : ".T"), x.bound};
    Shape order(x.type.shape.size());
    std::iota(order.begin(), order.end(), 0);
    Shuffle(order);
    return {StrCat("transpose(", x.text, ", ", ToString(order), ")"), x.bound};
  }

  Term Reshape(const Term& x) {
    Shape shape = x.type.shape;
    if (OneIn(2)) Shuffle(shape);
    if (shape.size() > 1 && OneIn(2)) {
      const int64_t axis = Below(std::ssize(shape) - 1);
      shape[axis + 1] *= shape[axis];
      shape.erase(shape.begin() + axis);
    } else if (!shape.empty()) {
      const int64_t axis = AnyAxis(x);
      const int64_t factor = std::gcd(shape[axis], Pick<int64_t>({2, 3, 6}));
      shape[axis] /= factor;
      shape.insert(shape.begin() + axis + Below(2), factor);
    } else {
      shape.push_back(-1);
    }
    return {StrCat("reshape(", x.text, ", ", ToString(shape), ")"), x.bound};
  }

  Term Gather(const Term& x) {
    const int64_t axis = OneIn(2) ? 0 : AnyAxis(x);
    const int64_t limit = x.type.shape[axis];
    if (limit == 0) return x;
    if (axis == 0 && !OneIn(4)) {
      Shape shape(Pick({0, 1, 1, 2}));
      for (int64_t& size : shape) size = AnySize();
      return {StrCat(x.text, "[", Indices(shape, limit), "]"), x.bound};
    }
    Shape shape = x.type.shape;
    shape[AnyAxis(x)] = 1;
    shape[axis] = AnySize();
    const std::string indices = OneIn(3) ? StrCat("argmax(", x.text, ", ", axis, ", keepdims=True)")
                                         : Indices(shape, limit);
    return {StrCat("take_along_axis(", x.text, ", ", indices, ", ", axis, ")"), x.bound};
  }

  Term Concat(const Term& x) {
    const int64_t axis = AnyAxis(x);
    std::vector<std::string> parts = {x.text};
    double bound = x.bound;
    do {
      Shape shape = x.type.shape;
      shape[axis] = AnySize();
      const Term part = OneIn(3) ? Term{x.text + " * 2", 2 * x.bound}
                                 : Input(OneIn(3) ? AnyType() : x.type.dtype, shape);
      parts.insert(OneIn(2) ? parts.begin() : parts.end(), part.text);
      bound = std::max(bound, part.bound);
    } while (OneIn(3));
    return {StrCat("concat([", absl::StrJoin(parts, ", "), "], axis=", axis, ")"), bound};
  }

  Term Product(const Term& x) {
    const Shape& sizes = x.type.shape;
    const bool on_left = sizes.size() == 1 || !OneIn(4);
    const int64_t depth = on_left ? sizes.back() : sizes[sizes.size() - 2];
    const auto terms = static_cast<double>(std::max<int64_t>(depth, 1));
    if (sizes.size() > 1 && on_left && OneIn(6)) {
      const Term a = Summable(x, std::sqrt(kLargestSum / terms));
      return {StrCat(a.text, " @ ", a.text, ".mT"), a.bound * a.bound * terms};
    }
    const Term a = Summable(x, kLargestSum / kInputBound / terms);
    Shape shape = {depth};
    const bool transposed = OneIn(2);
    if (!OneIn(6)) shape.insert(on_left == transposed ? shape.begin() : shape.end(), AnySize());
    if (shape.size() == 2 && OneIn(3)) {
      const bool batched = sizes.size() > 2;
      shape.insert(shape.begin(), batched ? sizes[sizes.size() - 3] : 1 + Below(3));
    }
    const DType dtype = OneIn(3) || !IsFloat(x.type.dtype) ? AnyFloat() : x.type.dtype;
    const bool is_bytes = OneIn(6);
    std::string b = Input(is_bytes ? AnyByte() : dtype, shape, /*whole=*/true).text;
    if (is_bytes) b = StrCat(DTypeName(dtype), "(", b, ")");
    if (transposed && shape.size() > 1) b += ".mT";
    return {on_left ? StrCat(a.text, " @ ", b) : StrCat(b, " @ ", a.text),
            a.bound * kInputBound * terms};
  }

  Term Reduce(const Term& x) {
    Shape axes = {OneIn(2) ? -1 : AnyAxis(x)};
    if (axes[0] > 0 && OneIn(2)) axes.push_back(Below(axes[0]));
    const std::string axis = axes.size() == 1 ? StrCat(axes[0]) : ToString(axes);
    const std::string given = OneIn(6) ? "" : StrCat(", axis=", axis);
    const std::string rest = StrCat(given, OneIn(2) ? ", keepdims=True)" : ")");
    const auto count = static_cast<double>(std::max<int64_t>(x.type.elements(), 1));
    if (OneIn(6)) return {StrCat("argmax(", x.text, rest), count};
    if (OneIn(3)) return {StrCat(Pick({"max(", "min("}), x.text, rest), x.bound};
    if (!IsFloat(x.type.dtype) && !OneIn(4)) return {StrCat("sum(", x.text, rest), x.bound * count};
    const Term a = Summable(x, kLargestSum / count);
    if (OneIn(3)) return {StrCat("mean(", a.text, rest)};
    return {StrCat("sum(", a.text, rest), a.bound * count};
  }

  // Reductions whose results return to their rows, as in a softmax or a norm.
  Term RowWise(const Term& x) {
    const std::string rows = StrCat(", axis=", OneIn(4) ? AnyAxis(x) : -1, ", keepdims=True)");
    if (OneIn(2)) return {StrCat(x.text, " - max(", x.text, rows), 2 * x.bound};
    const auto count = static_cast<double>(std::max<int64_t>(x.type.elements(), 1));
    const std::string a = Summable(x, kLargestSum / count / 2).text;
    return {StrCat(x.text, " * (1 / (sum(", a, " - min(", a, rows, rows, " + 0.5))")};
  }

  Term TopK(const Term& x) {
    const int64_t size = x.type.shape.back();
    const int64_t k = OneIn(4) ? Below(size + 1) : std::min(size, 1 + Below(5));
    return {StrCat("topk(", x.text, ", ", k, ")"), std::max(x.bound, static_cast<double>(size))};
  }

  Term Generate(const Term& x) {
    const int64_t size = x.type.shape.back();
    const auto bound = x.bound + 2 * static_cast<double>(size) + 2;
    return Pick<Term>({
        {StrCat(x.text, " + arange(", size, ")"), bound},
        {StrCat("where(arange(", 2 * size, ", 0, -2) > 3, ", x.text, ", 0)"), bound},
        {StrCat(x.text, " - ones(", x.text, ".shape)"), bound},
        {StrCat("f16(zeros([2, 1])) + f16([[1], [-2]]) * ", x.text, "[..., None, :]"), 2 * bound},
    });
  }

  Term AlongAxis(const Term& x) {
    const int64_t axis = OneIn(2) ? std::ssize(x.type.shape) - 1 : AnyAxis(x);
    const auto length = static_cast<double>(std::max<int64_t>(x.type.shape[axis], 1));
    if (OneIn(4)) return {StrCat("sort(", x.text, ", ", axis, ")"), x.bound};
    if (OneIn(3)) return {StrCat("argsort(", x.text, ", ", axis, ")"), length};
    const Term a = IsFloat(x.type.dtype) ? Summable(x, kLargestSum / length) : x;
    return {StrCat("cumsum(", a.text, ", ", axis, ")"), a.bound * length};
  }

  Term Scatter(const Term& x) {
    if (x.type.shape[0] == 0) return x;
    Shape shape = x.type.shape;
    shape[0] = AnySize();
    const std::string ids = Indices({shape[0]}, x.type.shape[0]);
    if (OneIn(4)) shape.erase(shape.begin());
    const std::string rows = OneIn(4) ? "1" : Input(x.type.dtype, shape, /*whole=*/true).text;
    if (OneIn(2))
      return {StrCat("scatter(", x.text, ", ", ids, ", ", rows, ")"), x.bound + kInputBound};
    const Term a = IsFloat(x.type.dtype) ? Summable(x, kLargestBound) : x;
    return {StrCat("scatter_add(", a.text, ", ", ids, ", ", rows, ")"),
            a.bound + kInputBound * static_cast<double>(options_.max_size)};
  }

  // A convolution or a pooling. Try() drops those whose window does not fit.
  Term Slide(const Term& x) {
    const Shape& sizes = x.type.shape;
    if (sizes.size() < 2 || sizes.size() > 4) return x;
    const int64_t size = 1 + Below(3);
    const std::string slide = StrCat(", ", 1 + Below(2), ", ", Below(size / 2 + 1));
    if (OneIn(4)) return {StrCat("max_pool(f32(", x.text, "), ", size, slide, ")"), x.bound};
    const int64_t channels = sizes[sizes.size() == 2 ? 0 : 1];
    const auto terms = static_cast<double>(std::max<int64_t>(channels, 1) * size * size);
    const Term a = Summable(x, kLargestSum / kInputBound / terms);
    if (OneIn(3)) return {StrCat("avg_pool(", a.text, ", ", size, slide, ")")};
    const int64_t groups = OneIn(2) ? 1 : std::gcd(channels, Pick<int64_t>({2, 3, 12}));
    Shape shape = {groups * (1 + Below(4)), channels / groups, size};
    if (sizes.size() == 4) shape.push_back(size);
    const std::string w = Input(AnyFloat(), shape, /*whole=*/true).text;
    return {StrCat("conv(", a.text, ", ", w, slide, ", ", 1 + Below(2), ", ", groups, ")"),
            a.bound * kInputBound * terms};
  }

  // Functions of the prelude, and indexing by several tensors.
  Term Library(const Term& x) {
    if (x.type.elements() == 0) return x;
    const int64_t count = 1 + Below(options_.max_size);
    const std::string form = Pick<std::string>(
        {"stack([$x, -$x], $a)", "repeat($x, 2, $a)", "tile($x, 2)", "flip($x, $a)",
         "roll($x, 2, $a)", "pad($x, (1, 2))", "triu($x, 1)", "any($x > 1, $a)",
         "isin(i32($x), i32([1, -2, 3]))", "uniform($x.shape, 7) < 0.5", "$x[$first, ..., $last]",
         "$x[..., $last]"});
    return {absl::StrReplaceAll(form, {{"$x", x.text},
                                       {"$a", StrCat(AnyAxis(x))},
                                       {"$first", Indices({count}, x.type.shape.front())},
                                       {"$last", Indices({count}, x.type.shape.back())}}),
            std::max(x.bound, 1.0)};
  }

  // Keeps a statement if it is valid and small enough. The compiler supplies its types.
  void Try(const Term& term) {
    std::string names = StrCat("t", statements_);
    if (absl::StartsWith(term.text, "topk(")) {
      names = OneIn(2) ? StrCat(names, ", i", statements_) : StrCat("v", statements_, ", ", names);
    }
    const std::string statement = StrCat(names, " = ", term.text, "\n");
    const absl::StatusOr<Graph> graph = Compile(statement, types_, FakeResidents());
    if (!graph.ok() || std::ranges::any_of(graph->nodes, [&](const Node& node) {
          return node.type.elements() > options_.max_elements;
        })) {
      return;
    }
    // Rounding to bf16 may take a whole number up by one part in 256.
    const double bound = term.bound < kLargestBound ? term.bound * 1.01 : kAnything;
    for (const Graph::Output& output : graph->outputs) {
      types_[output.name] = HintOf(graph->nodes[output.node].type);
      variables_.push_back({output.name, bound, types_[output.name]});
    }
    program_.text += statement;
    ++statements_;
  }

  std::mt19937_64 random_;
  RandomProgramOptions options_;
  RandomProgram program_;
  int64_t statements_ = 0;
  std::vector<Term> variables_;
  // Of the variables and of all inputs, read or not.
  InputTypes types_;
};

}  // namespace

RandomProgram MakeRandomProgram(uint64_t seed, const RandomProgramOptions& options) {
  return Generator(seed, options).Run();
}

}  // namespace halfpipe
