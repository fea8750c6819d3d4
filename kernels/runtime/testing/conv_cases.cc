#include "kernels/runtime/testing/conv_cases.h"

#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace halfpipe {

std::vector<ConvCase> ConvCases() {
  return {
      // What models use.
      {"f32(conv(x, w, stride=2, padding=3))", {1, 3, 17, 38}, {16, 3, 7, 7}},
      {"f32(conv(x, w, padding=1))", {3, 9, 5, 7}, {70, 9, 3, 3}},
      {"f32(conv(x, w))", {2, 20, 4, 9}, {33, 20, 1, 1}},
      {"f32(conv(x, w, stride=2))", {1, 16, 7, 20}, {16, 16, 1, 1}},
      {"f32(conv(x, w, stride=8))", {2, 3, 16, 27}, {20, 3, 8, 8}},
      {"f32(conv(x, w, padding=1, groups=21))", {2, 21, 6, 19}, {21, 1, 3, 3}},
      {"f32(conv(x, w, padding=3, groups=3))", {1, 3, 9, 37}, {3, 1, 7, 7}},
      {"f32(conv(x, w, stride=[2, 3], dilation=2, groups=2))", {1, 2, 18, 16}, {2, 1, 5, 5}},
      {"f32(conv(x, w, padding=2, dilation=2, groups=2))", {1, 4, 6, 9}, {36, 2, 3, 3}},
      {"f32(conv(x, w, stride=5))", {1, 1, 1003}, {17, 1, 10}},
      {"f32(conv(x, w))", {6, 40}, {5, 6, 3}},
      // Edges that are long enough for the CPU to skip their padding.
      {"f32(conv(x, w, padding=1))", {2, 70, 7, 7}, {17, 70, 3, 3}},
      {"f32(conv(x, w, stride=2, padding=[1, 2], dilation=[1, 2]))", {1, 3, 27, 23}, {16, 3, 4, 2}},
      // A single pixel, windows that lie wholly in the padding, and taps that are far apart.
      {"f32(conv(x, w))", {2, 5, 3, 4}, {18, 5, 3, 4}},
      {"f32(conv(x, w, padding=[4, 9]))", {1, 2, 2, 3}, {3, 2, 2, 2}},
      {"f32(conv(x, w, padding=10**6, dilation=10**6, stride=[1, 2]))", {1, 2, 3, 9}, {3, 2, 3, 3}},
      {"f32(conv(x, w, padding=2**24, stride=2**24))", {1, 2, 3, 9}, {3, 2, 2, 2}},
      // Operands that are views.
      {"f32(conv(transpose(x, [0, 3, 1, 2]), w, padding=1))", {2, 5, 18, 17}, {16, 17, 3, 3}},
      {"f32(conv(x, transpose(w, [3, 2, 0, 1])))", {1, 5, 6, 7}, {3, 2, 5, 19}},
      {"f32(conv(x[::-1, 1:, ::-2, ::3], w[1:, :, ::-1, ::-1]))", {2, 4, 9, 30}, {18, 3, 2, 3}},
      {"f32(conv(x[:, :4], w[:, 2:6]))", {2, 5, 4, 6}, {32, 7, 2, 2}},
  };
}

ConvCase RandomConvCase(uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto one_of = [&](std::initializer_list<int64_t> choices) {
    return choices.begin()[random() % choices.size()];
  };
  const int64_t groups = one_of({1, 1, 2, 5});
  const int64_t channels = one_of({1, 2, 5});
  ConvCase drawn{.x = {one_of({1, 2}), groups * channels},
                 .w = {groups * one_of({1, 2, 7, 16, 19}), channels}};
  Shape stride;
  Shape padding;
  Shape dilation;
  for (int64_t axes = one_of({1, 2, 2}); axes > 0; --axes) {
    const int64_t size = drawn.w.emplace_back(one_of({1, 2, 3, 5}));
    const int64_t span = (size - 1) * dilation.emplace_back(one_of({1, 1, 2, 3, 4})) + 1;
    const int64_t positions = one_of({1, 2, 5, axes == 1 ? 18 : 3});
    const int64_t padded = (positions - 1) * stride.emplace_back(one_of({1, 1, 2, 3, 6})) + span;
    drawn.x.push_back(std::max<int64_t>(padded - 2 * padding.emplace_back(one_of({0, 1, 3})), 1) +
                      one_of({0, 1}));
  }
  drawn.expression = absl::StrCat("f32(conv(x, w, stride=[", absl::StrJoin(stride, ", "),
                                  "], padding=[", absl::StrJoin(padding, ", "), "], dilation=[",
                                  absl::StrJoin(dilation, ", "), "], groups=", groups, "))");
  return drawn;
}

}  // namespace halfpipe
