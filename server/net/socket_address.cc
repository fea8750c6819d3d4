#include "server/net/socket_address.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <memory>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kernels/base/check.h"

namespace halfpipe {
namespace {

template <typename Family>
const Family& As(const SocketAddress& address) {
  return reinterpret_cast<const Family&>(address.storage);
}

// In network byte order.
std::optional<in_addr> Ipv4Of(const SocketAddress& address) {
  if (address.storage.ss_family == AF_INET) return As<sockaddr_in>(address).sin_addr;
  const in6_addr& ipv6 = As<sockaddr_in6>(address).sin6_addr;
  if (!IN6_IS_ADDR_V4MAPPED(&ipv6)) return std::nullopt;
  return in_addr{ipv6.s6_addr32[3]};
}

absl::StatusOr<std::vector<SocketAddress>> UnixAddress(absl::string_view name, bool is_abstract) {
  SocketAddress address;
  auto& unix_address = reinterpret_cast<sockaddr_un&>(address.storage);
  // A zero byte comes before an abstract name, and after a path.
  constexpr size_t kMostBytes = sizeof(unix_address.sun_path) - 1;
  if (name.empty() || name.size() > kMostBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("a Unix socket's name has from 1 to ", kMostBytes, " bytes"));
  }
  unix_address.sun_family = AF_UNIX;
  name.copy(unix_address.sun_path + (is_abstract ? 1 : 0), name.size());
  address.size = offsetof(sockaddr_un, sun_path) + name.size() + 1;
  return std::vector{address};
}

absl::StatusOr<std::vector<SocketAddress>> IpAddresses(absl::string_view text) {
  const size_t colon = text.rfind(':');
  const std::string host(absl::StripSuffix(absl::StripPrefix(text.substr(0, colon), "["), "]"));
  uint32_t port = 0;
  if (colon == absl::string_view::npos || host.empty() ||
      !absl::SimpleAtoi(text.substr(colon + 1), &port) || port > UINT16_MAX) {
    return absl::InvalidArgumentError("it is neither HOST:PORT nor unix:PATH");
  }
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &found); error != 0) {
    return absl::UnavailableError(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  std::vector<SocketAddress> addresses;
  for (; found != nullptr; found = found->ai_next) {
    SocketAddress address{.size = found->ai_addrlen};
    std::memcpy(&address.storage, found->ai_addr, address.size);
    address.set_port(port);
    const bool is_new = std::ranges::find(addresses, address.ToString(),
                                          &SocketAddress::ToString) == addresses.end();
    if (is_new) addresses.push_back(address);
  }
  return addresses;
}

}  // namespace

absl::StatusOr<std::vector<SocketAddress>> SocketAddress::Resolve(absl::string_view text) {
  if (absl::ConsumePrefix(&text, "unix-abstract:")) return UnixAddress(text, /*is_abstract=*/true);
  if (absl::ConsumePrefix(&text, "unix:")) {
    return UnixAddress(absl::StripPrefix(text, "//"), /*is_abstract=*/false);
  }
  return IpAddresses(text);
}

bool SocketAddress::is_local() const {
  if (is_unix()) return true;
  if (const auto ipv4 = Ipv4Of(*this)) return ntohl(ipv4->s_addr) >> 24 == IN_LOOPBACKNET;
  return IN6_IS_ADDR_LOOPBACK(&As<sockaddr_in6>(*this).sin6_addr);
}

bool SocketAddress::is_wildcard() const {
  if (is_unix()) return false;
  if (const auto ipv4 = Ipv4Of(*this)) return ipv4->s_addr == INADDR_ANY;
  return IN6_IS_ADDR_UNSPECIFIED(&As<sockaddr_in6>(*this).sin6_addr);
}

std::string SocketAddress::path() const { return is_unix() ? As<sockaddr_un>(*this).sun_path : ""; }

static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));

uint16_t SocketAddress::port() const {
  HP_DCHECK(!is_unix());
  return ntohs(As<sockaddr_in>(*this).sin_port);
}

void SocketAddress::set_port(uint16_t port) {
  HP_DCHECK(!is_unix());
  reinterpret_cast<sockaddr_in&>(storage).sin_port = htons(port);
}

std::string SocketAddress::ToString() const {
  HP_DCHECK(!is_unix());
  std::array<char, INET6_ADDRSTRLEN> host{};
  if (const auto ipv4 = Ipv4Of(*this)) {
    return absl::StrCat(inet_ntop(AF_INET, &*ipv4, host.data(), host.size()), ":", port());
  }
  const in6_addr& ipv6 = As<sockaddr_in6>(*this).sin6_addr;
  return absl::StrCat("[", inet_ntop(AF_INET6, &ipv6, host.data(), host.size()), "]:", port());
}

}  // namespace halfpipe
