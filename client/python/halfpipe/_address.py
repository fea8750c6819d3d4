"""Which addresses are valid, and which may go through a proxy."""

import ipaddress
import os
import re
import socket

_SOCKET_SCHEMES = ("unix:", "unix-abstract:")
# gRPC reads only these.
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")


def check_address(address: str) -> None:
    if address.startswith(_SOCKET_SCHEMES):
        return
    found = re.fullmatch(r"[^/\s]+:([0-9]{1,5})", address)
    if not found or not 1 <= int(found[1]) <= 65535:
        raise ValueError(
            f"{address!r} is neither HOST:PORT, with a port up to 65535, nor unix:PATH"
        )


def may_use_proxy(address: str) -> bool:
    """gRPC alone would send even 127.0.0.1 to the proxy, and the token with it."""
    if address.startswith(_SOCKET_SCHEMES) or not any(v in os.environ for v in _PROXY_VARIABLES):
        return False
    # The ipv4 and ipv6 schemes take a list.
    endpoints = re.sub("^(dns|ipv4|ipv6):", "", address.lower()).split(",")
    return not any(_is_loopback(each.rpartition(":")[0].strip("[]")) for each in endpoints)


def _is_loopback(host: str) -> bool:
    # RFC 6761 reserves these names, whether or not the resolver knows them.
    if f".{host}".rstrip(".").endswith(".localhost"):
        return True
    try:
        # The resolver knows every spelling of an IP address, such as 127.1.
        entries = socket.getaddrinfo(host.partition("%")[0], None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    ips = [ipaddress.ip_address(entry[4][0]) for entry in entries]
    # A connection to the unspecified address goes to loopback too.
    unmapped = (getattr(ip, "ipv4_mapped", None) or ip for ip in ips)
    return any(ip.is_loopback or ip.is_unspecified for ip in unmapped)
