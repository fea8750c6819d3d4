// The metadata keys and status conversions that the server and the SDK share.
#pragma once

#include <map>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "grpcpp/support/status.h"
#include "grpcpp/support/string_ref.h"

namespace halfpipe {

// In trailing metadata, the server instance that answered. In a request's metadata, the only
// instance that may answer.
inline constexpr const char* kInstanceIdKey = "halfpipe-instance-id";
// In a call's trailing metadata, the id that the server's log lines about it carry.
inline constexpr const char* kRequestIdKey = "halfpipe-request-id";
// In the trailing metadata of each call that the server ends as RESOURCE_EXHAUSTED: whether it
// had no room for one of the call's messages, which RunStream would send in chunks.
inline constexpr const char* kTryStreamKey = "halfpipe-try-stream";
inline constexpr const char* kTryStreamYes = "yes";
inline constexpr const char* kTryStreamNo = "no";

// Marks an error inside the server, so that the call ends with kTryStreamYes. Only for a call that
// has stored nothing, because clients send it again.
inline absl::Status AdviseStream(absl::Status error) {
  error.SetPayload(kTryStreamKey, absl::Cord());
  return error;
}

// The value of kTryStreamKey for a call that ends with `error`.
inline const char* TryStreamValue(const absl::Status& error) {
  return error.GetPayload(kTryStreamKey).has_value() ? kTryStreamYes : kTryStreamNo;
}

using Trailers = std::multimap<grpc::string_ref, grpc::string_ref>;

// Whether a client should repeat a failed Run as a RunStream.
inline bool ShouldTryStream(const absl::Status& status, const Trailers& trailers) {
  if (!absl::IsResourceExhausted(status)) return false;
  if (const auto advice = trailers.find(kTryStreamKey); advice != trailers.end()) {
    return advice->second == kTryStreamYes;
  }
  // A 0.1.0 server does not send the key, so each of its refusals is worth one try as a stream. An
  // error without the server's trailers is gRPC's own, and may have come after the call stored.
  return trailers.contains(kInstanceIdKey);
}

// A channel argument. Newer releases of gRPC use it, and not the keepalive timeout, to time out a
// ping.
inline constexpr const char* kPingTimeoutArgument = "grpc.http2.ping_timeout_ms";

// Abseil and gRPC number their codes alike.
inline grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

inline absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace halfpipe
