#include "kernels/compiler/sizes/sym_shape.h"

#include <algorithm>

#include "kernels/base/status_macros.h"

namespace halfpipe {

absl::Status CheckShape(const SymShape& shape) {
  HP_RETURN_IF_ERROR(CheckShape(HintOf(shape)));
  if (std::ranges::none_of(shape, &SymInt::can_vary)) return absl::OkStatus();
  // Both tests pass at the hints, and are made for their guards.
  SymInt product = 1;
  for (const SymInt size : shape) {
    static_cast<void>(size >= 0);
    product *= Max(size, 1);
  }
  static_cast<void>(product <= kMaxElements);
  return absl::OkStatus();
}

std::string SymType::ToString() const { return HintOf(*this).ToString(); }

Shape HintOf(const SymShape& shape) {
  Shape hints(shape.size());
  std::ranges::transform(shape, hints.begin(), &SymInt::hint);
  return hints;
}

Shape WithPlaceholders(const SymShape& shape) {
  Shape sizes(shape.size());
  std::ranges::transform(shape, sizes.begin(), &SymInt::ValueOrPlaceholder);
  return sizes;
}

}  // namespace halfpipe
