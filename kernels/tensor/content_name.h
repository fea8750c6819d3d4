// Names that a tensor's content determines, so they mean the same on every server.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "absl/strings/string_view.h"
#include "halfpipe/tensor.h"

struct evp_md_ctx_st;

namespace halfpipe {

inline constexpr absl::string_view kContentNamePrefix = "sha256.";

// "sha256." and the lowercase digest of the type, as in "f16[2, 3]", a newline, and the bytes.
std::string ContentName(const Tensor& tensor);

// Computes the same name incrementally.
class ContentHasher {
 public:
  explicit ContentHasher(const TensorType& type);

  void Add(std::span<const std::byte> bytes);
  // Call once, after the last Add().
  std::string Name();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

}  // namespace halfpipe
