#include "client/address.h"

#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace halfpipe {
namespace {

// RFC 6761 reserves these, whether or not the resolver knows them.
bool IsLoopbackName(absl::string_view host) {
  absl::ConsumeSuffix(&host, ".");
  return host == "localhost" || absl::EndsWith(host, ".localhost");
}

// A connection to the unspecified address, 0.0.0.0 or ::, goes to loopback too. The server's test
// differs in this, since a listener there is open to the network.
bool IsLoopback(in_addr_t network_order) {
  const uint32_t ip = ntohl(network_order);
  return ip >> 24 == IN_LOOPBACKNET || ip == INADDR_ANY;
}

bool IsLoopback(const in6_addr& ip) {
  if (IN6_IS_ADDR_V4MAPPED(&ip)) return IsLoopback(ip.s6_addr32[3]);
  return IN6_IS_ADDR_LOOPBACK(&ip) || IN6_IS_ADDR_UNSPECIFIED(&ip);
}

bool IsLoopback(const sockaddr* address) {
  if (address->sa_family == AF_INET6) {
    return IsLoopback(reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr);
  }
  return IsLoopback(reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr);
}

// The resolver knows every spelling of an IP address, such as 127.1, and the names in /etc/hosts.
bool ResolvesToLoopback(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &hints, &first) != 0) return false;
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    if (IsLoopback(entry->ai_addr)) return true;
  }
  return false;
}

bool HasLoopbackHost(absl::string_view host_and_port) {
  absl::string_view host = host_and_port.substr(0, host_and_port.rfind(':'));
  host = absl::StripSuffix(absl::StripPrefix(host, "["), "]");
  host = host.substr(0, host.find('%'));  // An IPv6 zone.
  return IsLoopbackName(host) || ResolvesToLoopback(std::string(host));
}

}  // namespace

bool IsSocketPath(absl::string_view address) {
  return absl::StartsWith(address, "unix:") || absl::StartsWith(address, "unix-abstract:");
}

absl::Status CheckAddress(const std::string& address) {
  if (IsSocketPath(address)) return absl::OkStatus();
  const size_t colon = address.rfind(':');
  int port = 0;
  if (colon != std::string::npos && colon > 0 && !absl::StrContains(address, '/') &&
      absl::SimpleAtoi(address.substr(colon + 1), &port) && port >= 1 && port <= 65535) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat("'", address, "' is neither HOST:PORT, with a port up to 65535, nor unix:PATH"));
}

bool IsLocalAddress(absl::string_view address) {
  if (IsSocketPath(address)) return true;
  const std::string lowercase = absl::AsciiStrToLower(address);
  absl::string_view rest = lowercase;
  for (const char* scheme : {"dns:", "ipv4:", "ipv6:"}) absl::ConsumePrefix(&rest, scheme);
  // The ipv4 and ipv6 schemes take a list.
  const std::vector<absl::string_view> endpoints = absl::StrSplit(rest, ',');
  return std::ranges::any_of(endpoints, HasLoopbackHost);
}

bool MayUseProxy(absl::string_view address) {
  // gRPC reads only these variables. If none is set, the DNS lookup can be skipped.
  constexpr std::array kVariables = {"grpc_proxy", "https_proxy", "http_proxy"};
  const auto is_set = [](const char* name) { return std::getenv(name) != nullptr; };
  return std::ranges::any_of(kVariables, is_set) && !IsLocalAddress(address);
}

}  // namespace halfpipe
