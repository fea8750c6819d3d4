#include "kernels/tensor/content_name.h"

#include <openssl/evp.h>
#include <openssl/sha.h>

#include <array>
#include <new>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace halfpipe {
namespace {

// SHA-256 accepts any input, so only OpenSSL's small allocations can fail.
void Require(bool succeeded) {
  if (!succeeded) throw std::bad_alloc();
}

}  // namespace

std::string ContentName(const Tensor& tensor) {
  ContentHasher hasher(tensor.type());
  hasher.Add({tensor.data(), static_cast<size_t>(tensor.bytes())});
  return hasher.Name();
}

ContentHasher::ContentHasher(const TensorType& type) : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  Require(context_ && EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr) == 1);
  const std::string heading = type.ToString() + "\n";
  Add(std::as_bytes(std::span(heading)));
}

void ContentHasher::Add(std::span<const std::byte> bytes) {
  Require(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1);
}

std::string ContentHasher::Name() {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  Require(EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr) == 1);
  return absl::StrCat(
      kContentNamePrefix,
      absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()}));
}

}  // namespace halfpipe
