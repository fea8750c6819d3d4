#include "client/credentials.h"

#include <algorithm>
#include <iostream>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "proto/text_file.h"

namespace halfpipe {
namespace {

void PrintWarning(const std::string& line) {
  std::cerr << absl::StrCat("halfpipe: warning: ", line, "\n");
}

// gRPC aborts the process if a header holds a byte that is not printable ASCII.
bool FitsHeader(absl::string_view token) { return std::ranges::all_of(token, absl::ascii_isprint); }

}  // namespace

absl::StatusOr<ChannelSecurity> ChannelSecurity::Open(const ClientOptions& options) {
  if (!options.tls) return ChannelSecurity();
  const TlsOptions& tls = *options.tls;
  HP_ASSIGN_OR_RETURN(std::shared_ptr<TlsReloader> files,
                      TlsReloader::Open({tls.cert_file, tls.key_file, tls.ca_file},
                                        options.on_warning ? options.on_warning : PrintWarning));
  return ChannelSecurity{std::move(files), tls.server_name};
}

absl::Status TokenSource::Load() {
  if (!FitsHeader(fixed_token_)) {
    return absl::InvalidArgumentError("the token is not printable ASCII");
  }
  if (file_.empty()) return absl::OkStatus();
  if (!fixed_token_.empty()) {
    return absl::InvalidArgumentError("give a token or a token file, not both");
  }
  const MutexLock lock(mutex_);
  return ReadFile();
}

std::string TokenSource::Current() {
  if (file_.empty()) return fixed_token_;
  const MutexLock lock(mutex_);
  if (std::chrono::steady_clock::now() >= next_read_) ReadFile().IgnoreError();
  return file_token_;
}

bool TokenSource::HasOtherThan(const std::string& refused) {
  if (file_.empty()) return false;
  const MutexLock lock(mutex_);
  ReadFile().IgnoreError();
  return file_token_ != refused;
}

std::string TokenSource::Advice(const std::string& sent) const {
  if (sent.empty()) return "this client sent no token; give it a `token` or a `token_file`";
  if (file_.empty()) return "check this client's token against the server's --token_file";
  return "this client sent the first token in " + file_;
}

absl::Status TokenSource::ReadFile() {
  next_read_ = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  HP_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(file_));
  const std::vector<absl::string_view> tokens = TokensIn(text);
  if (tokens.empty()) {
    return absl::InvalidArgumentError(file_ + " holds no token, only blank lines or # comments");
  }
  const absl::string_view token = tokens.front();
  if (!FitsHeader(token)) {
    return absl::InvalidArgumentError("the token in " + file_ + " is not printable ASCII");
  }
  file_token_ = std::string(token);
  return absl::OkStatus();
}

}  // namespace halfpipe
