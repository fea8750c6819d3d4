#include "server/rpc/credentials.h"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/sha.h>
#include <openssl/ssl.h>

#include <cerrno>
#include <cstring>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace halfpipe {
namespace {

absl::Status TlsFileError(absl::string_view flag, absl::string_view path,
                          absl::string_view wanted) {
  const auto error = ERR_get_error();
  const char* reason = ERR_SYSTEM_ERROR(error) ? std::strerror(ERR_GET_REASON(error))
                                               : ERR_reason_error_string(error);
  ERR_clear_error();
  return absl::InvalidArgumentError(
      absl::StrCat(flag, "=", path, " is not ", wanted, ": ", absl::NullSafeStringView(reason)));
}

}  // namespace

absl::Status TlsFiles::Check() const {
  if (certificate.empty() != key.empty() || (certificate.empty() && !client_ca.empty())) {
    return absl::InvalidArgumentError("TLS needs both --tls_cert and --tls_key");
  }
  if (!enabled()) return absl::OkStatus();
  const std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> context(SSL_CTX_new(TLS_server_method()),
                                                             SSL_CTX_free);
  // Otherwise an encrypted key makes OpenSSL ask at the terminal.
  SSL_CTX_set_default_passwd_cb(context.get(), [](char*, int, int, void*) { return -1; });
  if (SSL_CTX_use_certificate_chain_file(context.get(), certificate.c_str()) != 1) {
    return TlsFileError("--tls_cert", certificate, "a certificate in PEM form");
  }
  if (SSL_CTX_use_PrivateKey_file(context.get(), key.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context.get()) != 1) {
    return TlsFileError("--tls_key", key, "that certificate's unencrypted key in PEM form");
  }
  if (!client_ca.empty() && SSL_CTX_load_verify_file(context.get(), client_ca.c_str()) != 1) {
    return TlsFileError("--tls_client_ca", client_ca, "a certificate in PEM form");
  }
  return absl::OkStatus();
}

TokenFile::Digest TokenFile::DigestOf(absl::string_view token) {
  Digest digest{};
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(), digest.data());
  return digest;
}

absl::Status TokenFile::Read() {
  std::ifstream file(path_);
  std::vector<Digest> digests;
  for (std::string line; std::getline(file, line);) {
    const absl::string_view token = absl::StripAsciiWhitespace(absl::StripPrefix(line, "\uFEFF"));
    if (!token.empty()) digests.push_back(DigestOf(token));
  }
  if (!file.eof()) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot read --token_file=", path_, ": ", std::strerror(errno)));
  }
  const std::lock_guard lock(mutex_);
  digests_ = std::move(digests);
  if (!digests_.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("--token_file=", path_, " holds no token"));
}

bool TokenFile::Accepts(absl::string_view authorization) const {
  constexpr absl::string_view kScheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase(authorization, kScheme)) return false;
  // Digests have one length, so comparing them does not show a token's.
  const Digest given = DigestOf(absl::StripAsciiWhitespace(authorization.substr(kScheme.size())));
  const std::lock_guard lock(mutex_);
  bool found = false;
  for (const Digest& known : digests_) {
    found |= CRYPTO_memcmp(known.data(), given.data(), given.size()) == 0;
  }
  return found;
}

}  // namespace halfpipe
