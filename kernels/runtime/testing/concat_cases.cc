#include "kernels/runtime/testing/concat_cases.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <limits>
#include <random>
#include <utility>
#include <variant>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"

namespace halfpipe {
namespace {

class ConcatWriter {
 public:
  ConcatWriter(uint64_t seed, ConcatCase::Options options, NamedTensors& inputs)
      : random_(seed), options_(options), inputs_(inputs) {}

  std::string Program(uint64_t kind) {
    switch (kind % 8) {
      case 0:
        return Map();
      case 1:
        return Reduction();
      case 2:
        return absl::StrCat("s, i = topk(", Operand(RandomShape(), AnyType()), ", 2)");
      default:
        return Product();
    }
  }

  std::string MapOfComputedParts() {
    Shape shape(1 + Below(3));
    for (int64_t& size : shape) size = 1 + Below(5);
    const int64_t axis = Below(std::ssize(shape));
    const int64_t count = OneIn(12) ? 24 : OneOf({2, 2, 3});
    shape[axis] = OneOf({1, 2, 5, 16, 19});
    const DType dtype = AnyType();
    std::string text = absl::StrCat("c = ", Joined(shape, axis, count, dtype), "\n");
    const std::string second = Joined(shape, axis, count, dtype);
    shape[axis] *= count;
    const std::string whole = Part(shape, dtype);
    const std::string row = Part({shape.back()}, dtype);
    const char* use = OneOf({"y = $0 * $1 + c * $1", "y = where($0 > 0, c, $1)", "y = c - $2",
                             "y = c * arange($3)", "y = f32(c)[::-1] + $0", "y = -c[..., $3 // 3:]",
                             "y = c[None] * i32([1, -2])[:, None, None, None]",
                             "z = c + $0\ny = concat([z, z * $1])", "y = sum(f32(c * $0), axis=-1)",
                             "y = $1[i32(c > 0) - 1] + 1"});
    return text + absl::Substitute(use, whole, row, second, shape.back());
  }

 private:
  using enum DType;

  int64_t Below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }
  bool OneIn(int64_t times) { return Below(times) == 0; }
  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[Below(std::ssize(choices))];
  }

  DType FloatType() { return OneOf({kF16, kBf16, kF32}); }
  DType AnyType() { return OneIn(4) ? OneOf({kI32, kI64}) : FloatType(); }

  Shape RandomShape() {
    if (options_.long_axes && OneIn(8)) return OneOf<Shape>({{3, 9000}, {9000, 3}, {130, 4100}});
    Shape shape(1 + Below(3));
    for (int64_t& size : shape) size = 2 + Below(OneOf({3, 12, shape.size() < 3 ? 150 : 30}));
    return shape;
  }

  Tensor Elements(const TensorType& type) {
    if (IsFloat(type.dtype) && !options_.exact) return RandomReals(type, Below(1000));
    if (type.dtype != kBool) return RandomIntegers(type, Below(1000));
    std::vector<double> bits(type.elements());
    for (double& bit : bits) bit = OneIn(2) ? 1 : 0;
    return Tensor::FromValues(type, bits).value();
  }

  // An input, read through a view that gives it one of several layouts.
  std::string Part(const Shape& shape, DType dtype) {
    Shape stored = shape;
    std::string view;
    const int64_t layout = Below(12);
    if (layout < 2 && shape.size() > 1) {
      std::swap(stored.back(), stored[shape.size() - 2]);
      view = ".mT";
    } else if (layout == 2) {
      stored.back() += 3;
      view = "[..., 3:]";
    } else if (layout == 3) {
      stored.back() *= 2;
      view = "[..., ::2]";
    } else if (layout == 4) {
      view = "[::-1]";
    }
    const std::string name = absl::StrCat("x", inputs_.size());
    inputs_[name] = Elements({dtype, stored});
    return name + view;
  }

  // A concat along a random axis. It may be sliced afterwards, which cuts or misses some parts.
  std::string Operand(Shape shape, DType dtype) {
    int64_t axis = Below(std::ssize(shape));
    // An axis of size 1 has no seam inside it.
    if (shape[axis] == 1 && !OneIn(8)) axis = std::ranges::max_element(shape) - shape.begin();
    const int64_t length = shape[axis];
    const int64_t before = OneIn(4) ? Below(5) : 0;
    const int64_t total = before + length + (OneIn(4) ? Below(5) : 0);
    std::vector<int64_t> seams(OneIn(12) ? 20 : 1 + Below(3));
    for (int64_t& seam : seams) seam = Below(total + 1);
    seams.insert(seams.end(), {0, total});
    std::ranges::sort(seams);

    const bool mixes_types = OneIn(4);
    std::vector<std::string> parts;
    for (size_t index = 1; index < seams.size(); ++index) {
      shape[axis] = seams[index] - seams[index - 1];
      if (mixes_types && dtype != kBool) dtype = IsFloat(dtype) ? FloatType() : OneOf({kI32, kI64});
      parts.push_back(Part(shape, dtype));
      if (dtype != kBool && OneIn(10)) parts.back() += " * 2";  // a part that must be computed
    }
    const std::vector<std::string> leading(axis, ":, ");
    return absl::Substitute("concat([$0], axis=$1)[$2$3:$4]", absl::StrJoin(parts, ", "), axis,
                            absl::StrJoin(leading, ""), before, before + length);
  }

  // A concat of `count` parts of about this shape, most of which must be computed.
  std::string Joined(Shape shape, int64_t axis, int64_t count, DType dtype) {
    const int64_t width = shape[axis];
    const int64_t unevenness = OneIn(6) ? 1 : 0;
    std::vector<std::string> parts;
    for (int64_t index = 0; index < count; ++index) {
      shape[axis] = width + (index == 0 ? unevenness : index == 1 ? -unevenness : 0);
      const char* form = OneOf({"$0", "-$0", "-$0", "abs($0) * $1", "where($0 > 0, $0, $1)",
                                "$0 + arange($2)", "$1[i32($0 > 0) - 1]"});
      const std::string view = Part(shape, dtype);
      const std::string row = Part({shape.back()}, dtype);
      parts.push_back(absl::Substitute(form, view, row, shape.back()));
      if (index > 1 && unevenness == 0 && OneIn(4)) parts.back() = parts.front();
    }
    return absl::Substitute("concat([$0], axis=$1)", absl::StrJoin(parts, ", "), axis);
  }

  // Of `shape`, or to be broadcast to it.
  std::string Broadcast(Shape shape, DType dtype) {
    if (OneIn(2)) shape[Below(std::ssize(shape))] = 1;
    return Operand(shape, dtype);
  }

  std::string Map() {
    const Shape shape = RandomShape();
    const std::string first = Operand(shape, AnyType());
    if (OneIn(4)) return absl::StrCat("y = -", first, shape.size() > 1 ? ".mT" : "");
    const bool selects = OneIn(3);
    const std::string second = Broadcast(shape, selects ? kBool : AnyType());
    return absl::Substitute(selects ? "y = where($1, $0, 7)" : "y = $0 * $1", first, second);
  }

  std::string Reduction() {
    Shape shape = RandomShape();
    const int64_t axis = Below(std::ssize(shape));
    const std::string elements = Operand(shape, AnyType());
    shape[axis] = 1;
    const std::string per_row = Operand(shape, FloatType());
    return absl::Substitute(OneIn(2) ? "y = sum(f32($0), axis=$1, keepdims=True) * $2"
                                     : "x = $0\ny = (x - max(x, axis=$1, keepdims=True)) * $2",
                            elements, axis, per_row);
  }

  std::string Product() {
    struct Sizes {
      int64_t count, m, n, k;
    };
    auto [count, m, n, k] = OneOf<Sizes>(
        {{1, 4, 150, 140}, {1, 150, 4, 140}, {3, 40, 70, 50}, {40, 5, 5, 6}, {40, 2, 2, 40}});
    for (int64_t* size : {&count, &m, &n, &k}) *size = 1 + Below(*size);
    if (options_.long_axes && OneIn(8)) {
      count = 1;
      m = 1 + Below(2);
      n = OneOf({1, 2, 20, 70});
      k = 4096 * (1 + Below(n < 20 ? 9 : 2)) + OneOf({0, 1, 500});
    }
    const DType dtype = FloatType();
    const auto factor = [&](int64_t rows, int64_t columns, bool is_concat) {
      const bool turned = OneIn(2);
      Shape shape = turned ? Shape{columns, rows} : Shape{rows, columns};
      if (count > 1 && !OneIn(5)) shape.insert(shape.begin(), count);
      return (is_concat ? Operand(shape, dtype) : Part(shape, dtype)) + (turned ? ".mT" : "");
    };
    const int64_t concats = Below(3);
    const std::string left = factor(m, k, concats != 0);
    const std::string right = factor(k, n, concats != 1);
    std::string result = absl::StrCat(OneIn(3) ? "" : "f32", "(", left, " @ ", right, ")");
    if (OneIn(4)) absl::StrAppend(&result, " + ", Broadcast({m, n}, kF32));
    if (!OneIn(3)) return "y = " + result;
    return absl::StrCat("s, i = topk(", result, ", ", std::min<int64_t>(n, 3), ")");
  }

  std::mt19937 random_;
  const ConcatCase::Options options_;
  NamedTensors& inputs_;
};

const char* TapeNameOf(const Step& step) {
  if (step.product() != nullptr) return "epilogue";
  if (std::holds_alternative<TopKStep>(step.kind)) return "scores";
  return std::holds_alternative<ReduceStep>(step.kind) ? "reduction" : "map";
}

const char* SeamNameOf(const Step& step, const ProductStep::Factor& factor) {
  const std::optional<Window>& window = step.accesses[factor.front().access].window;
  if (!window) return "K";
  const size_t from_last = step.shape.size() - 1 - step.SeamAxis(*window);
  return std::array{"N", "M", "batch"}[std::min<size_t>(from_last, 2)];
}

}  // namespace

ConcatCase ConcatCase::Random(uint64_t seed, Options options) {
  ConcatCase made;
  made.text = ConcatWriter(seed, options, made.inputs).Program(seed);
  made.text += made.text.starts_with("s, i") ? "\nreturn s, i" : "\nreturn y";
  return made;
}

ConcatCase ConcatCase::OfComputedParts(uint64_t seed) {
  ConcatCase made;
  made.text = ConcatWriter(seed, {.exact = true}, made.inputs).MapOfComputedParts() + "\nreturn y";
  return made;
}

Job ConcatCase::Loading() const {
  return MakeJob(text, inputs, Delivery::kKeep,
                 {.least_loaded_concat_bytes = 0, .least_part_run = 0})
      .value();
}

Job ConcatCase::Copying() const {
  constexpr int64_t kNever = std::numeric_limits<int64_t>::max();
  return MakeJob(text, inputs, Delivery::kKeep,
                 {.least_loaded_concat_bytes = kNever, .least_part_run = kNever})
      .value();
}

std::string ConcatCase::Describe() const {
  std::string lines;
  for (const auto& [name, input] : inputs) {
    absl::StrAppend(&lines, name, ": ", input.type().ToString(), "\n");
  }
  return lines + text;
}

std::set<std::string> SeamsIn(const Plan& plan) {
  std::set<std::string> seams;
  for (const Stage& stage : plan.stages) {
    for (const Step& step : stage.steps) {
      for (const int load : step.InstructionsOf(Instruction::Kind::kLoadParts)) {
        seams.insert(step.tape[load].per_row ? "per row" : TapeNameOf(step));
      }
      const ProductStep* product = step.product();
      if (product == nullptr) continue;
      const bool left = product->left.size() > 1;
      const bool right = product->right.size() > 1;
      if (left) seams.insert(absl::StrCat("left, along ", SeamNameOf(step, product->left)));
      if (right) seams.insert(absl::StrCat("right, along ", SeamNameOf(step, product->right)));
      if (left && right) seams.insert("both operands");
      if ((left || right) && std::holds_alternative<TopKStep>(step.kind)) seams.insert("search");
    }
  }
  return seams;
}

std::set<std::string> EveryKindOfSeam() {
  return {"map",
          "reduction",
          "per row",
          "epilogue",
          "scores",
          "left, along M",
          "left, along K",
          "left, along batch",
          "right, along N",
          "right, along K",
          "right, along batch",
          "both operands",
          "search"};
}

}  // namespace halfpipe
