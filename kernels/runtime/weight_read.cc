#include "kernels/runtime/weight_read.h"

#include <algorithm>
#include <functional>
#include <span>

namespace halfpipe {

std::optional<WeightRead> WeightReadOf(const Plan& plan, const Step& step) {
  constexpr int64_t kLeastElements = 16 << 10;
  const ProductStep* product = step.product();
  if (product == nullptr) return std::nullopt;
  const size_t m = step.shape.size() - 2;
  const auto read_of = [&](WeightRead::Side side) -> std::optional<WeightRead> {
    const bool is_left = side == WeightRead::Side::kLeft;
    const ProductStep::Factor& factor = is_left ? product->left : product->right;
    const Access& access = step.accesses[factor.front().access];
    const Buffer& buffer = plan.buffers[access.buffer];
    const Shape& strides = access.layout.strides;
    const size_t line_axis = is_left ? m : m + 1;
    const WeightRead read{access.buffer,
                          factor.front().access,
                          side,
                          {buffer.dtype, access.layout.offset, strides[line_axis],
                           factor.front().depth_stride, step.shape[line_axis], product->depth},
                          step.elements() / step.shape[line_axis]};
    const bool is_one_matrix =
        factor.size() == 1 && !access.window &&
        (is_left ? m == 0 : std::ranges::all_of(std::span(strides).first(m), std::logical_not()));
    if (buffer.role != Buffer::Role::kBinding || !is_one_matrix || read.weight.count < read.rows ||
        read.weight.count < kLeastElements / read.weight.depth) {
      return std::nullopt;
    }
    return read;
  };
  const std::optional<WeightRead> right = read_of(WeightRead::Side::kRight);
  return right ? right : read_of(WeightRead::Side::kLeft);
}

}  // namespace halfpipe
