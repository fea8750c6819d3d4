// The rules of attention(), in the reference interpreter.
#include <gtest/gtest.h>

#include <string>

#include "kernels/compiler/testing/examples.h"

namespace halfpipe {
namespace {

// With a query of zeros, the result is the mean of the visible values.
std::string Attending(const std::string& call) {
  return "k = ones([1, 3, 2]); u = f16([[[2], [4], [12]]]); q = zeros([1, 2, 2])\n" + call;
}

TEST(AttentionTest, MasksAndCausalityHideKeys) {
  ExpectOutcomes({
      {Attending("attention(q, k, u)"), "f32[1, 2, 1] 6 6"},
      {Attending("attention(q, k, u, causal=True)"), "f32[1, 2, 1] 3 6"},
      {Attending("attention(q, k, u, v > 0)"), "f32[1, 2, 1] 7 7"},
      {Attending("attention(q, k, u, v > 0, causal=True)"), "f32[1, 2, 1] 2 7"},
      {Attending("attention(q, k, u, f32([-inf, 5, 5]))"), "f32[1, 2, 1] 8 8"},
      {Attending("attention(q, k, u, False)"), "f32[1, 2, 1] 0 0"},
      {Attending("attention(q, k[:, :1], u[:, :1], causal=True)"), "f32[1, 2, 1] 0 2"},
  });
}

TEST(AttentionTest, HeadsShareTheirGroupsKeys) {
  ExpectOutcomes({
      {"attention(ones([4, 1, 1]), ones([2, 1, 1]), f32([[[1]], [[2]]]))", "f32[4, 1, 1] 1 1 2 2"},
      {"t = f16([[[1]]]); attention(t, t, f16([[[[3]]], [[[5]]]]))", "f16[2, 1, 1, 1] 3 5"},
      {"t = ones([1, 1, 1, 1, 1, 1, 1, 1]); sum(attention(t, t, t))", "f32[] 1"},
  });
}

TEST(AttentionTest, TheScaleDefaultsToTheInverseRootOfTheFeatures) {
  ExpectOutcomes({
      {"t = reshape(f32(arange(8)), [1, 2, 4]) / 8\n"
       "sum(attention(t, t, t) == attention(t, t, t, scale=0.5))",
       "i64[] 8"},
      {"t = f32([[[1], [3]]]); attention(t, t, t, scale=-1000)", "f32[1, 2, 1] 1 1"},
  });
}

TEST(AttentionTest, AxesMayBeEmpty) {
  ExpectOutcomes({
      {Attending("attention(q, k[:, :0], u[:, :0])"), "f32[1, 2, 1] 0 0"},
      {Attending("attention(q[..., :0], k[..., :0], u)"), "f32[1, 2, 1] 6 6"},
      {Attending("attention(q[:0], k[:0], u[:0]).shape[0]"), "i64[] 0"},
  });
}

TEST(AttentionTest, ErrorsShowTheShapes) {
  ExpectInvalid({
      {Attending("attention(q, k, u[:, 1:])"),
       "q is f32[1, 2, 2], k is f32[1, 3, 2] and v is f16[1, 2, 1]: k and v differ in their number "
       "of positions"},
      {"attention(x, x, x)", "write q[None]"},
      {Attending("attention(q, u, u)"), "q and k differ in their last axis"},
      {Attending("attention(q, k, i32(u))"), "all must be floats"},
      {Attending("attention(q, k, ones([2, 3, 1]))"), "their number of heads"},
      {"t = ones([3, 1, 1]); attention(ones([4, 1, 1]), t, t)", "3 heads of k do not divide the 4"},
      {"t = ones([3, 1, 1, 1]); attention(t[1:], t, t)", "batch axes do not broadcast"},
      {"t = ones([1, 1, 20000]); attention(t, t, t)", "at most 16384 features"},
      {"t = ones([2, 2**20, 1]); attention(t, t, t)", "at most 2^40 scores"},
      {Attending("attention(q, k, u, ones([3, 3]))"),
       "f32[3, 3] does not broadcast to the scores, [1, 2, 3]"},
      {Attending("attention(q, k, u, i64(v))"), "write mask != 0"},
      {Attending("attention(q, k, u, causal=v)"), "True or False"},
      {Attending("attention(q, k, u, scale=v)"), "scale must be a constant"},
  });
}

}  // namespace
}  // namespace halfpipe
