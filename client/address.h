// The addresses that a client may be given.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace halfpipe {

bool IsSocketPath(absl::string_view address);

// Accepts "HOST:PORT" and "unix:PATH". gRPC would guess a missing port, and wrap one that is too
// large.
absl::Status CheckAddress(const std::string& address);

// Whether an address, with or without one of gRPC's schemes, is a Unix socket or this machine's
// loopback. It looks a name up, and one that does not resolve is not local.
bool IsLocalAddress(absl::string_view address);

// Whether the environment names a proxy, and the address is not local. Left to itself, gRPC would
// send loopback calls to the proxy too, with their tokens.
bool MayUseProxy(absl::string_view address);

}  // namespace halfpipe
