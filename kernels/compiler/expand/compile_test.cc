// The graphs and layouts that the compiler hands on.
#include "kernels/compiler/expand/compile.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/compiler/expand/declarations.h"
#include "kernels/compiler/testing/fake_residents.h"
#include "kernels/compiler/testing/interpret.h"
#include "kernels/compiler/testing/random_program.h"

namespace halfpipe {
namespace {

using testing::HasSubstr;

Graph GraphOf(absl::string_view text) {
  const InputTypes inputs = {{"x", {DType::kF16, {8, 8}}}, {"u", {DType::kF16, {8}}}};
  return Compile(text, inputs, FakeResidents({{"net.w", {DType::kF16, {8, 8}}}})).value();
}

int64_t CountOf(NodeKind kind, absl::string_view text) {
  return std::ranges::count(GraphOf(text).nodes, kind, &Node::kind);
}

std::string NamesOf(const std::vector<Binding>& bindings) {
  std::string names;
  for (const Binding& binding : bindings) {
    absl::StrAppend(&names, binding.resident ? "resident " : "input ", binding.name, ";");
  }
  return names;
}

std::string BindingsOf(absl::string_view text) { return NamesOf(GraphOf(text).bindings); }

TEST(CompileTest, EachNamedTensorIsBoundOnce) {
  EXPECT_EQ(BindingsOf("x @ net.w + x * net.w"), "input x;resident net.w;");
  EXPECT_EQ(BindingsOf("t = u; x"), "input u;input x;");
  EXPECT_EQ(BindingsOf("for i in range(0): t = u\nx"), "input x;input u;");
  EXPECT_EQ(BindingsOf("u: f16[N]\nN"), "input u;");
}

// The bindings, or the error, where inputs and resident tensors share the prefix `net`.
std::string WithDottedInputs(absl::string_view text) {
  const TensorType type{DType::kF16, {2}};
  const absl::StatusOr<Graph> graph =
      Compile(text, {{"fc.weight", type}, {"layer.0.weight", type}, {"net.w", type}},
              FakeResidents({{"net.w", type}, {"net.b", type}}));
  return graph.ok() ? NamesOf(graph->bindings) : std::string(graph.status().message());
}

TEST(CompileTest, InputsMayHaveDottedNames) {
  for (const char* text : {"layer.0.weight", "layer[0].weight.T", "p = layer[1 - 1]; p.weight",
                           "layer[0].weight: f16[N]\nN", "def f(): return layer.0.weight\n1",
                           "for i in range(0): t = layer[0].weight[1]\n1"}) {
    EXPECT_EQ(WithDottedInputs(text), "input layer.0.weight;") << text;
  }
  EXPECT_EQ(WithDottedInputs("net.w + net.b"), "input net.w;resident net.b;");
  EXPECT_THAT(WithDottedInputs("fc.wieght"), HasSubstr("the nearest name is 'fc.weight'"));
  EXPECT_THAT(WithDottedInputs("cf.weight"), HasSubstr("the nearest name is 'fc.weight'"));
  EXPECT_THAT(WithDottedInputs("fc + 1"), HasSubstr("such as 'fc.weight'"));
}

TEST(CompileTest, NothingHidesADottedInput) {
  const TensorType row{DType::kF16, {2}};
  const absl::StatusOr<Graph> graph =
      Compile("w[0] + pi.weight", {{"w.0", row}, {"pi.weight", row}},
              FakeResidents({{"w", {DType::kF16, {2, 2}}}}));
  ASSERT_EQ(graph.status(), absl::OkStatus());
  EXPECT_EQ(NamesOf(graph->bindings), "input w.0;input pi.weight;");
}

TEST(CompileTest, AnOutputKnowsWhetherItIsACast) {
  for (const char* text : {"f32(x)", "f16(x)", "t = f16(x - u); t", "i64([1])", "bf16(2)",
                           "def f(a): return f32(a)\n[f(x)][0]"}) {
    EXPECT_TRUE(GraphOf(text).outputs[0].is_cast) << text;
  }
  for (const char* text : {"x", "t = f16(x); x", "concat([x, f32(x)])", "concat([f32(x)])",
                           "f32(x) - u", "f32(x).T", "t = f32(x); t += 1", "1.5"}) {
    EXPECT_FALSE(GraphOf(text).outputs[0].is_cast) << text;
  }
}

TEST(CompileTest, AnErrorCarriesItsPositionApart) {
  const auto position = [](absl::string_view text) {
    return PositionOf(Compile(text, {}, FakeResidents()).status());
  };
  EXPECT_EQ(position("y = 1\nz = gleu(y)"), "2:5");
  EXPECT_EQ(position("y = 'a"), "1:5");
  EXPECT_EQ(position("y = 1 + missing"), "1:9");
  EXPECT_EQ(position("y = 1"), "");
  EXPECT_EQ(PositionOf(absl::InvalidArgumentError("1:1: elsewhere")), "");
}

TEST(CompileTest, OutputsKeepTheProgramsOrder) {
  const Graph graph = GraphOf("a = x; b = u; return b, a");
  ASSERT_EQ(graph.outputs.size(), 2);
  EXPECT_EQ(graph.outputs[0].name, "b");
  EXPECT_EQ(graph.outputs[1].name, "a");
}

// The outputs' names, or the error's position and message.
std::string OutputsOf(absl::string_view text) {
  const TensorType type{DType::kF16, {2, 2}};
  const absl::StatusOr<Graph> graph =
      Compile(text, {{"x", type}, {"s.t", type}},
              FakeResidents({{"s.w", type}, {"net.layer.0.w", type}, {"net.layer.1.w", type}}));
  if (!graph.ok()) return std::string(graph.status().message());
  std::string names;
  for (const Graph::Output& output : graph->outputs) absl::StrAppend(&names, output.name, ";");
  return names;
}

TEST(CompileTest, ADottedOutputHasItsTensorsFullName) {
  for (const char* text :
       {"return s.w, s.t", "return (s.w, s.t)", "return [s.w, s.t,]", "return (s.w), s.t,",
        "return s.w, s.t, s.w", "p = s; return p.w, p.t"}) {
    EXPECT_EQ(OutputsOf(text), "s.w;s.t;") << text;
  }
  EXPECT_EQ(OutputsOf("i = 0; return net.layer[i + 1].w, net.layer[0].w, net.layer.1.w"),
            "net.layer.1.w;net.layer.0.w;");
  EXPECT_EQ(OutputsOf("w = s.w; return w, s.w, x, x"), "w;s.w;x;");
}

TEST(CompileTest, AnOutputThatIsNoNameIsRefused) {
  for (const char* item : {"x + 1", "s.w.T", "s.w[0]", "x.shape", "[x][0]", "exp(x)", "*x", "1"}) {
    EXPECT_THAT(OutputsOf(absl::StrCat("return s.t, ", item, ", x")),
                HasSubstr("1:13: each output needs a name"))
        << item;
  }
  EXPECT_THAT(OutputsOf("return ()"), HasSubstr("each output needs a name"));
  EXPECT_THAT(OutputsOf("return [t for t in x]"), HasSubstr("each output needs a name"));
  EXPECT_THAT(OutputsOf("return net.layer[0]"), HasSubstr("such as 'net.layer.0.w'"));
  EXPECT_THAT(OutputsOf("return s.ww"), HasSubstr("the nearest name is 's.w'"));
  EXPECT_THAT(OutputsOf("s.w, s.t"), HasSubstr("write 'return a, b'"));
  EXPECT_EQ(OutputsOf("len(x), 3"), "result;");
}

TEST(CompileTest, AFunctionRoundedStraightBackUsesItsTable) {
  for (const char* text : {"exp(x)", "f16(exp(x)) + 1", "exp(x.T)[0]", "exp(f16(x * 3))",
                           "exp(x) > 2", "exp(x) @ u", "exp(net.w)"}) {
    EXPECT_EQ(CountOf(NodeKind::kLookup, text), 1) << text;
  }
  for (const char* text : {"exp(x * 3)", "exp(x) + 1", "f32(exp(x))", "bf16(exp(x))"}) {
    EXPECT_EQ(CountOf(NodeKind::kLookup, text), 0) << text;
  }
}

TEST(CompileTest, GeneratorsTakeNoMemory) {
  EXPECT_TRUE(GraphOf("f16(ones([2**40])) + arange(2**40)").literals.empty());
}

TEST(CompileTest, TheGraphGrowsLinearly) {
  for (const char* body : {"x = x + x * x", "x = softmax(x @ net.w.T) + layer_norm(x, u, u)",
                           "x = (x + 1)[::-1].T; t = x > 0", "x = concat([x, x])[4:12]"}) {
    const auto nodes = [&](int turns) {
      return std::ssize(
          GraphOf(absl::StrCat("for i in range(", turns, "):\n  ", body, "\nx")).nodes);
    };
    EXPECT_EQ(nodes(1002) - nodes(2), 100 * (nodes(12) - nodes(2))) << body;
  }
}

TEST(CompileTest, RoundingAChainOfViewsAtEveryLinkStaysLinear) {
  EXPECT_LT(GraphOf("y = x + 1\nfor i in range(1000):\n  y = y.T; t = f16(y)\nt").nodes.size(),
            2100);
}

TEST(CompileTest, OnlyTopLevelDeclarationsAreListed) {
  const std::vector<Declaration> listed =
      ListDeclarations("ids: i64[B, 7]\ndef f(t):\n  t: f16[N]\nnet[0].w: bf16[]\n1").value();
  ASSERT_EQ(listed.size(), 2);
  EXPECT_EQ(listed[0].name + ": " + listed[0].TypeToString(), "ids: i64[B, 7]");
  EXPECT_EQ(listed[1].name + ": " + listed[1].TypeToString(), "net.0.w: bf16[]");
}

std::vector<int64_t> Positions(const SymShape& symbolic_shape, const SymLayout& symbolic_layout) {
  const Shape shape = HintOf(symbolic_shape);
  const Layout layout = HintOf(symbolic_layout);
  std::vector<int64_t> positions = {layout.offset};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    std::vector<int64_t> longer;
    for (const int64_t start : positions) {
      for (int64_t i = 0; i < shape[axis]; ++i) longer.push_back(start + i * layout.strides[axis]);
    }
    positions = longer;
  }
  return positions;
}

// Returns how many views of views could be composed.
int CheckLayouts(const Graph& graph) {
  int composed = 0;
  for (const Node& outer : graph.nodes) {
    if (outer.kind != NodeKind::kView) continue;
    const Node& inner = graph.nodes[outer.operands[0]];
    std::vector<int64_t> positions = Positions(outer.type.shape, outer.layout);
    const bool each_once = std::ssize(positions) == inner.type.elements() &&
                           std::set(positions.begin(), positions.end()).size() == positions.size();
    EXPECT_EQ(IsPermutation(outer.type.shape, outer.layout, inner.type.elements()), each_once);
    if (inner.kind != NodeKind::kView) continue;
    const auto layout = Compose(outer.type.shape, outer.layout, inner.type.shape, inner.layout);
    if (!layout) continue;
    const std::vector<int64_t> beneath = Positions(inner.type.shape, inner.layout);
    for (int64_t& position : positions) position = beneath[position];
    EXPECT_EQ(Positions(outer.type.shape, *layout), positions);
    ++composed;
  }
  return composed;
}

TEST(CompileTest, RandomProgramsGiveSoundGraphsAndLayouts) {
  std::set<NodeKind> kinds;
  int composed = 0;
  for (uint64_t seed = 0; seed < 500; ++seed) {
    const RandomProgram program = MakeRandomProgram(seed, {.max_elements = 1000});
    SCOPED_TRACE(program.text);
    const Graph graph = Compile(program.text, TypesOf(program.inputs), FakeResidents()).value();
    EXPECT_EQ(graph.bindings.size(), program.inputs.size());
    EXPECT_EQ(Interpret(graph, BindTensors(graph.bindings, program.inputs)).status(),
              absl::OkStatus());
    composed += CheckLayouts(graph);
    for (const Node& node : graph.nodes) kinds.insert(node.kind);
  }
  kinds.insert(NodeKind::kAttention);  // Its results are not exact, so it has tests of its own.
  EXPECT_EQ(kinds.size(), static_cast<size_t>(NodeKind::kPool) + 1);
  EXPECT_GT(composed, 100);
}

TEST(CompileTest, ASeedGivesOneProgram) {
  EXPECT_EQ(MakeRandomProgram(7).text, MakeRandomProgram(7).text);
  EXPECT_NE(MakeRandomProgram(7).text, MakeRandomProgram(8).text);
}

}  // namespace
}  // namespace halfpipe
