// Branches, loops, comprehensions and the names of types. testing/examples.h lists the tensors.
#include <gtest/gtest.h>

#include <string>

#include "kernels/compiler/testing/examples.h"
#include "kernels/compiler/testing/interpret.h"

namespace halfpipe {
namespace {

TEST(ControlTest, OnlyTheChosenBranchRuns) {
  ExpectOutcomes({
      {"x[9] if x.ndim > 2 else 1 if 1 else unknown", "i64[] 1"},
      {"0 and unknown or 2 or 1 / 0", "i64[] 2"},
      {"if v.ndim == 2:\n  y = v.mT\nelif not v.ndim:\n  y = 0\nelse:\n  y = -v\ny",
       "f16[3] -1 2 -3"},
      {"def f(a, b=None):\n  if b is None: return a\n  return a * b\nf(2) + f(2, 5)", "i64[] 12"},
      {"(ids if 1 else v)[0]", "i64[] -1"},
      {"v[1 if 1 else 0:2 if 0 else 3]", "f16[2] -2 3"},
  });
}

TEST(ControlTest, AComprehensionsVariablesAreItsOwn) {
  ExpectOutcomes({
      {"i = 7; a = [i for i in range(2)]\ni", "i64[] 7"},
      {"stack([x for x in x[:, 0]]) + x[0, 0]", "f16[2] 2 5"},
      {"def f(): return [i for i in [1]][0] + i\ni = 5\nf()", "i64[] 6"},
      {"[[i * j for i in range(i)][-1] for i in (2, 3) for j in [10] if i]", "i64[2] 10 20"},
      {"def f(a): return -a\n[f(f) for f in [1]]", "i64[1] -1"},
  });
  ExpectNotFound({{"a = [k for k in range(2)]\nk", "'k' is no variable"}});
  EXPECT_EQ(Outcome("a = [k for k in range(2)]\nk").find("nearest name is 'k'"), std::string::npos);
}

TEST(ControlTest, BreakAndContinueLeaveTheInnermostLoop) {
  ExpectOutcomes(
      {{"t = 0\nfor i in range(3):\n  for j in [1, 2, 3, 4]:\n    if j == 2: continue\n"
        "    if j == 4: break\n    t += j\n  if i == 1: break\nt",
        "i64[] 8"}});
  ExpectInvalid({
      {"break", "outside a loop"},
      {"for i in [1]:\n  def f(): continue\n1", "outside a loop"},
      {"for a, b in [(1, x)]: y = b[5]\ny", "with the item = (1, f16[2, 3]) in the loop at 1:1"},
      {"for a in 3: y = a\ny", "a list, or a tensor with an axis, not 3"},
      {"assert x.ndim == 3, 'a batch of images'\nx", "1:1: a batch of images"},
      {"assert x.ndim == 3, x.shape\nx", "1:1: (2, 3)"},
      {"assert x.ndim == 3, ('got ', x.shape)\nx", "1:1: got (2, 3)"},
  });
}

TEST(ControlTest, AnUnknownNameIsReportedWhereItStands) {
  ExpectNotFound(
      {{"unknown.reshape(\nx.shape)", "1:1: 'unknown'"}, {"unknown[\nids]", "1:1: 'unknown'"}});
}

TEST(ControlTest, IntRefusesAConstantThatIsNoI64) {
  ExpectInvalid({{"int(nan)", "does not fit i64"},
                 {"int(-1e30)", "does not fit i64"},
                 {"arange(nan)", "does not fit i64"}});
}

TEST(ControlTest, ATensorOfTheFullNameWinsOverASpelling) {
  NamedTensors residents;
  for (const char* name : {"q", "q.size", "q.sum", "np", "np.pi", "np.sum", "float16", "f32.w"}) {
    const auto place = static_cast<double>(residents.size());
    residents[name] = Tensor::FromValues({DType::kI64, {}}, {&place, 1}).value();
  }
  const auto value = [&](const char* program) {
    const absl::StatusOr<NamedTensors> outputs = InterpretProgram(program, {}, residents);
    EXPECT_TRUE(outputs.ok()) << outputs.status();
    return outputs.ok() ? outputs->at("result").ValueAt(0) : -1;
  };
  EXPECT_EQ(value("q.size * 100 + q.sum * 10 + q.sum()"), 120);
  EXPECT_EQ(value("np.pi * 100 + np.sum * 10 + np.sum(np)"), 453);
  EXPECT_EQ(value("float16(float16) + np.float16(1)"), 7);
  EXPECT_EQ(value("f32.w.astype(f32) + q.ndim"), 7);
  EXPECT_EQ(value("f32.w + ones([], dtype=f32)"), 8);
  EXPECT_EQ(value("ravel(q)[0] + size(q) + floor(np.e)"), 3);
}

}  // namespace
}  // namespace halfpipe
