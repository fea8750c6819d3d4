// `+=` and its kin. The expected values are Python's and NumPy's.
#include <gtest/gtest.h>

#include "kernels/compiler/testing/examples.h"

namespace halfpipe {
namespace {

TEST(UpdatesTest, AListGrowsUnderAllItsNames) {
  ExpectOutcomes({
      {"a = [1]; b = a; a += [2]; i64(b)", "i64[2] 1 2"},
      {"a = [1]; b = a; b += 2, 3; i64(a)", "i64[3] 1 2 3"},
      {"a = [1, 2]; a += a; a += a; i64(a)", "i64[8] 1 2 1 2 1 2 1 2"},
      {"def add(to):\n  to += [2]\na = [1]; add(a); i64(a)", "i64[2] 1 2"},
      {"def add(to=[]):\n  to += [2]\n  return to\nadd(); i64(add())", "i64[2] 2 2"},
      {"def two(a):\n  return a, a\na, b = two([1]); a += [2]; i64(b)", "i64[2] 1 2"},
  });
}

TEST(UpdatesTest, CopiesAndTuplesStayAsTheyWere) {
  ExpectOutcomes({
      {"a = [1]; b = a[:]; c = a + []; a += [2]; i64(b + c)", "i64[2] 1 1"},
      {"a = [1]; b = a; a = a + [2]; i64(b)", "i64[1] 1"},
      {"a = x.shape; b = a; a += (4,); i64(a + b)", "i64[5] 2 3 4 2 3"},
      {"for i in range(3):\n  a = []; a += [i]\ni64(a)", "i64[1] 2"},
  });
}

TEST(UpdatesTest, AListInsideAnotherCannotGrow) {
  ExpectInvalid({
      {"a = [1]; b = [a]; a += [2]; i64(b)", "write a = a + b"},
      {"b = ([1], 2); a = b[0]; a += [2]; 1", "an item of another"},
      {"a = [1]; a += [a]; 1", "an item of another"},
  });
  ExpectOutcomes({
      {"a = [1]; c = [a]; b = [2]; a = a + b; i64(a + c[0])", "i64[3] 1 2 1"},
      {"a = [1]; b = [a]; b = 0; a += [2]; i64(a)", "i64[2] 1 2"},
  });
}

TEST(UpdatesTest, AppendingIsWithinTheStepLimitOnEveryTurn) {
  ExpectOutcomes({{"a = []\nfor i in range(100000): a += [i]\nsum(i64(a))", "i64[] 4999950000"}});
}

TEST(UpdatesTest, ATensorKeepsItsShape) {
  ExpectInvalid({
      {"v -= x", "updating f16[3] with f16[2, 3] would change its shape to [2, 3]"},
      {"v += v[None]", "shape to [1, 3]"},
      {"y = gain; y *= v", "shape to [3]"},
      {"y = gain; y /= v[:0]", "shape to [0]"},
      {"x @= x.T", "shape to [2, 2]"},
      {"y = v > 0; y |= x > 0", "as in a = a + b"},
  });
  ExpectOutcomes({
      {"x -= v", "x: f16[2, 3] 0 4 0 3 7 3"},
      {"x @= v[:, None] * v; x.shape[1]", "i64[] 3"},
      {"y = f16(1); y += v", "y: f16[3] 2 -1 4"},
      {"y = 1; y += v", "y: f16[3] 2 -1 4"},
      {"a = v; b = x; a = a + b", "a: f16[2, 3] 2 0 6 5 3 9"},
  });
}

}  // namespace
}  // namespace halfpipe
