#include "server/net/token_file.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "proto/text_file.h"

namespace halfpipe {

TokenFile::Digest TokenFile::DigestOf(absl::string_view token) {
  Digest digest{};
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(), digest.data());
  return digest;
}

absl::Status TokenFile::Read() {
  const absl::StatusOr<std::string> text = ReadTextFile(path_);
  if (!text.ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot read --token_file=", text.status().message()));
  }
  std::vector<Digest> digests;
  for (const absl::string_view token : TokensIn(*text)) digests.push_back(DigestOf(token));
  const MutexLock lock(mutex_);
  digests_ = std::move(digests);
  if (!digests_.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("--token_file=", path_, " holds no token"));
}

bool TokenFile::Accepts(absl::string_view authorization) const {
  constexpr absl::string_view kScheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase(authorization, kScheme)) return false;
  // Comparing digests, which all have one length, keeps the timing from revealing a token's length.
  const Digest given = DigestOf(absl::StripAsciiWhitespace(authorization.substr(kScheme.size())));
  const MutexLock lock(mutex_);
  bool found = false;
  for (const Digest& known : digests_) {
    found |= CRYPTO_memcmp(known.data(), given.data(), given.size()) == 0;
  }
  return found;
}

}  // namespace halfpipe
