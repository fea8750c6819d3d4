#include "proto/tls_files.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "proto/text_file.h"

namespace halfpipe {
namespace {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

Owned<BIO> ReaderOf(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free_all};
}

// Without this, an encrypted key makes OpenSSL ask for its password at the terminal.
int NoPassword(char*, int, int, void*) { return -1; }

// Also empties this thread's OpenSSL error queue, which gRPC would take for its own failure.
absl::Status Fault(const std::string& path, absl::string_view problem) {
  const char* const reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return absl::InvalidArgumentError(
      absl::StrCat(path, " ", problem, reason == nullptr ? "" : absl::StrCat(" (", reason, ")")));
}

absl::StatusOr<std::string> ReadPem(const std::string& path) {
  HP_ASSIGN_OR_RETURN(std::string text, ReadTextFile(path));
  const absl::string_view lines = absl::StripAsciiWhitespace(text);
  if (lines.empty()) return absl::InvalidArgumentError(path + " is empty, and should hold PEM");
  // OpenSSL would take a BEGIN line that was cut short for a comment.
  const absl::string_view last_line = lines.substr(lines.rfind('\n') + 1);
  if (absl::StartsWith("-----BEGIN", last_line) || absl::StartsWith(last_line, "-----BEGIN")) {
    return absl::InvalidArgumentError(path + " ends in the middle of a PEM block");
  }
  return text;
}

// Checks every certificate, because gRPC silently stops at the first damaged one and would use only
// a part of the chain or bundle.
absl::StatusOr<std::vector<Owned<X509>>> ParseCertificates(const std::string& path,
                                                           const std::string& text) {
  const Owned<BIO> reader = ReaderOf(text);
  std::vector<Owned<X509>> certificates;
  while (X509* const next = PEM_read_bio_X509_AUX(reader.get(), nullptr, NoPassword, nullptr)) {
    certificates.emplace_back(next, X509_free);
  }
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) {
    return Fault(path, "holds a PEM certificate that is damaged or cut short");
  }
  ERR_clear_error();
  if (certificates.empty()) return Fault(path, "holds no certificate in PEM form");
  return certificates;
}

absl::Status ReloadIdentity(const TlsPaths& paths, TlsPem& pem) {
  if (paths.certificate.empty()) return absl::OkStatus();
  HP_ASSIGN_OR_RETURN(std::string chain_text, ReadPem(paths.certificate));
  HP_ASSIGN_OR_RETURN(std::string key_text, ReadPem(paths.key));
  if (chain_text == pem.certificate && key_text == pem.key) return absl::OkStatus();

  HP_ASSIGN_OR_RETURN(const auto chain, ParseCertificates(paths.certificate, chain_text));
  const Owned<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(ReaderOf(key_text).get(), nullptr, NoPassword, nullptr),
      EVP_PKEY_free);
  if (!key) return Fault(paths.key, "holds no complete, unencrypted private key in PEM form");
  // Loading the chain into an SSL_CTX also applies the system's security policy, such as the
  // minimum key size, as gRPC will.
  const Owned<SSL_CTX> context(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  bool usable = context && SSL_CTX_use_certificate(context.get(), chain[0].get()) == 1;
  for (size_t i = 1; usable && i < chain.size(); ++i) {
    usable = SSL_CTX_add1_chain_cert(context.get(), chain[i].get()) == 1;
  }
  if (!usable) return Fault(paths.certificate, "holds a certificate that cannot be used");
  if (X509_check_private_key(chain[0].get(), key.get()) != 1) {
    return Fault(paths.key, "is not the key of the certificate in " + paths.certificate);
  }
  pem.certificate = std::move(chain_text);
  pem.key = std::move(key_text);
  return absl::OkStatus();
}

absl::Status ReloadAuthorities(const std::string& path, TlsPem& pem) {
  if (path.empty()) return absl::OkStatus();
  HP_ASSIGN_OR_RETURN(std::string text, ReadPem(path));
  if (text != pem.ca) HP_RETURN_IF_ERROR(ParseCertificates(path, text).status());
  pem.ca = std::move(text);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<TlsReloader>> TlsReloader::Open(TlsPaths paths, Warn warn,
                                                               std::chrono::milliseconds period) {
  if (paths.certificate.empty() != paths.key.empty()) {
    return absl::InvalidArgumentError("a TLS certificate and its key must be given together");
  }
  std::unique_ptr<TlsReloader> reloader(new TlsReloader(std::move(paths), std::move(warn), period));
  {
    const MutexLock lock(reloader->mutex_);
    HP_RETURN_IF_ERROR(reloader->Reload());
  }
  return reloader;
}

std::shared_ptr<const TlsPem> TlsReloader::Current() {
  const MutexLock lock(mutex_);
  if (std::chrono::steady_clock::now() < next_read_) return pem_;
  const absl::Status fault = Reload();
  if (!fault.ok() && fault != last_fault_) {
    warn_(absl::StrCat(fault.message(), "; the last good TLS files stay in use"));
  }
  last_fault_ = fault;
  return pem_;
}

absl::Status TlsReloader::Reload() {
  next_read_ = std::chrono::steady_clock::now() + period_;
  TlsPem pem = *pem_;
  absl::Status fault = ReloadIdentity(paths_, pem);
  fault.Update(ReloadAuthorities(paths_.ca, pem));
  if (pem != *pem_) pem_ = std::make_shared<TlsPem>(std::move(pem));
  return fault;
}

}  // namespace halfpipe
