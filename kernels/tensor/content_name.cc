#include "kernels/tensor/content_name.h"

#include <openssl/evp.h>
#include <openssl/sha.h>

#include <array>
#include <memory>
#include <new>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace halfpipe {

std::string ContentName(const Tensor& tensor) {
  const std::string heading = tensor.type().ToString() + "\n";
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(),
                                                                   EVP_MD_CTX_free);
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  const bool hashed = context && EVP_DigestInit_ex(context.get(), EVP_sha256(), nullptr) == 1 &&
                      EVP_DigestUpdate(context.get(), heading.data(), heading.size()) == 1 &&
                      EVP_DigestUpdate(context.get(), tensor.data(), tensor.bytes()) == 1 &&
                      EVP_DigestFinal_ex(context.get(), digest.data(), nullptr) == 1;
  // SHA-256 accepts any input, so only OpenSSL's small allocations can have failed.
  if (!hashed) throw std::bad_alloc();
  return absl::StrCat(
      kContentNamePrefix,
      absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()}));
}

}  // namespace halfpipe
