// Amounts of memory as people write them.
#pragma once

#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"

namespace halfpipe {

inline constexpr int64_t kKiB = int64_t{1} << 10;
inline constexpr int64_t kMiB = int64_t{1} << 20;
inline constexpr int64_t kGiB = int64_t{1} << 30;

// As in "100 B", "64 MiB" or "1.50 GiB".
std::string FormatBytes(int64_t bytes);

// A flag's value: a positive number with an optional unit, as in "512MiB", "1.5GB" or "8Gi".
struct ByteSize {
  int64_t bytes = 0;
};
bool AbslParseFlag(absl::string_view text, ByteSize* size, std::string* error);
std::string AbslUnparseFlag(ByteSize size);

}  // namespace halfpipe
