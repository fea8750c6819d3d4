// Chooses among the product kernels of kernel/, and works out their grids and arguments.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/steps/fused_kernel.h"

namespace halfpipe::cuda {

// Which kernel runs a product. It depends on the operands' types and strides, and on a few classes
// of size.
struct ProductScheme {
  FastPath path = FastPath::kTiledProduct;
  DType dtype = DType::kF16;
  // The same, or for the few-row kernel a byte type.
  DType right_dtype = DType::kF16;
  // Whether the operand is contiguous along K, or else along M or N.
  bool left_along_depth = true;
  bool right_along_depth = true;

  // Returns nullopt if no kernel of the context's fast paths suits the product.
  static std::optional<ProductScheme> For(const StepContext& context, const ProductStep& product);

  KernelBody Body() const;
  // The size of that body's Arguments.
  int64_t argument_bytes() const;

  friend bool operator==(const ProductScheme&, const ProductScheme&) = default;
};

struct ProductOperands {
  const ProductStep& product;
  std::span<const View> views;  // as for StepKernel::Enqueue()
};

// Whether the scheme's kernel can take this box: that depends on addresses, and on the sizes.
bool CanLaunch(const ProductScheme& scheme, const Tuning& tuning, const Shape& shape,
               const ProductOperands& operands);

struct ProductLaunch {
  Grid grid;
  std::vector<std::byte> arguments;
};

// For a box that CanLaunch() accepts.
absl::StatusOr<ProductLaunch> PrepareLaunch(const ProductScheme& scheme, const Gpu& gpu,
                                            const Shape& shape, const ProductOperands& operands);

}  // namespace halfpipe::cuda
