// A stable sort of the rows of an array in the GPU's memory. -0 equals 0, and NaN is the greatest.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "kernels/cuda/steps/launch.h"

namespace halfpipe::cuda {

// The kernel for one pair of types. To sort `count` dense i64 keys with their positions:
//
//   const Shape shape = {count};
//   RowSorter(DType::kI64, DType::kI64).Sort(launch, shape, DenseView(keys, DType::kI64, shape),
//                                            {.values = DenseView(sorted, DType::kI64, shape),
//                                             .positions = DenseView(order, DType::kI64, shape)});
class RowSorter {
 public:
  // The views have the leading axes of the elements, may have any strides, and do not overlap the
  // elements.
  struct Request {
    std::optional<View> values;     // receives the sorted elements
    std::optional<View> positions;  // receives their columns, as i64
    // An i64 for each element, which stands in for its column in `positions`.
    std::optional<View> labels;
    // How many results each row has, if not all.
    std::optional<int64_t> kept;
    bool descends = false;
  };

  // The two types have the same lane, and `values` holds every element exactly. The sort moves half
  // as many bytes if that is not i64.
  RowSorter(DType elements, DType values);

  const std::string& source() const { return source_; }
  int64_t heap_bytes() const;
  // For estimates: the bytes that a sort of rows of this length moves, for each element.
  int64_t TrafficPerElement(int64_t length) const;

  // Queues the sort along the last axis of `shape`, which is not empty. Rows of more than
  // kernel::kSortTile elements take scratch for two keys an element, of 8 bytes or for i64 of 16.
  absl::Status Sort(const LaunchContext& launch, const Shape& shape, const View& elements,
                    const Request& request) const;

 private:
  int key_bytes_;
  std::string source_;
};

}  // namespace halfpipe::cuda
