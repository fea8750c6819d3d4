// What both ends of a call agree on, beside the messages.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "grpcpp/support/status.h"

namespace halfpipe {

// In a call's trailing metadata, the server that answered. In a request, the only one that may.
inline constexpr const char* kInstanceIdKey = "halfpipe-instance-id";
// In a call's trailing metadata, the id that the server's log lines about it carry.
inline constexpr const char* kRequestIdKey = "halfpipe-request-id";

// Newer releases of gRPC wait this long for a ping's answer, whatever the keepalive timeout says.
inline constexpr const char* kPingTimeoutArgument = "grpc.http2.ping_timeout_ms";

// Abseil and gRPC number their codes alike.
inline grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

inline absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace halfpipe
