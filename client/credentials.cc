#include "client/credentials.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kernels/tensor/status_macros.h"
#include "proto/text_file.h"

namespace halfpipe {
namespace {

absl::Status CheckPemFile(const std::string& path, absl::string_view label) {
  if (path.empty()) return absl::OkStatus();
  HP_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  if (absl::StrContains(text, absl::StrCat(label, "-----"))) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(path, " holds no ", label, " in PEM form"));
}

// gRPC ends the process over any other byte in a header.
bool FitsHeader(absl::string_view token) { return std::ranges::all_of(token, absl::ascii_isprint); }

}  // namespace

absl::Status CheckTlsFiles(const TlsOptions& tls) {
  if (tls.cert_file.empty() != tls.key_file.empty()) {
    return absl::InvalidArgumentError("mutual TLS needs both a certificate and its key");
  }
  HP_RETURN_IF_ERROR(CheckPemFile(tls.ca_file, "CERTIFICATE"));
  HP_RETURN_IF_ERROR(CheckPemFile(tls.cert_file, "CERTIFICATE"));
  return CheckPemFile(tls.key_file, "PRIVATE KEY");
}

absl::Status TokenSource::Load() {
  if (!FitsHeader(token_)) return absl::InvalidArgumentError("the token is not printable ASCII");
  if (file_.empty()) return absl::OkStatus();
  if (!token_.empty()) return absl::InvalidArgumentError("give a token or a token file, not both");
  return ReadFile();
}

std::string TokenSource::Current() {
  if (file_.empty()) return token_;
  const std::lock_guard lock(mutex_);
  if (std::chrono::steady_clock::now() >= next_read_) ReadFile().IgnoreError();
  return token_;
}

bool TokenSource::HasOtherThan(const std::string& refused) {
  if (file_.empty()) return false;
  const std::lock_guard lock(mutex_);
  ReadFile().IgnoreError();
  return token_ != refused;
}

absl::Status TokenSource::ReadFile() {
  next_read_ = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  HP_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(file_));
  const absl::string_view lines = absl::StripAsciiWhitespace(absl::StripPrefix(text, "\uFEFF"));
  const absl::string_view token = absl::StripAsciiWhitespace(lines.substr(0, lines.find('\n')));
  if (token.empty() || !FitsHeader(token)) {
    return absl::InvalidArgumentError(absl::StrCat(file_, " holds no token of printable ASCII"));
  }
  token_ = std::string(token);
  return absl::OkStatus();
}

}  // namespace halfpipe
