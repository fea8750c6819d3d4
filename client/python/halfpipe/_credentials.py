"""Tokens and TLS files, which may be rewritten while a client runs."""

import contextlib
import logging
import os
import ssl
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

File: TypeAlias = str | os.PathLike[str]

_REREAD_SECONDS = 1
_log = logging.getLogger("halfpipe")


class TokenSource:
    def __init__(self, token: str | None, file: File | None) -> None:
        if token and file:
            raise ValueError("give a token or a token file, not both")
        self._file = file
        self._next_read = 0.0
        self._token = _checked(token or "", "the token") if not file else self._read(file)

    def current(self) -> str:
        if self._file and time.monotonic() >= self._next_read:
            self.reread()
        return self._token

    def reread(self) -> str:
        """While the file is missing, empty or broken, its last good token stays in use."""
        if self._file:
            with contextlib.suppress(OSError, ValueError):
                self._token = self._read(self._file)
        return self._token

    def advice(self) -> str:
        if self._file:
            return f"this client sent the first token in {self._file}"
        if self._token:
            return "check this client's token against the server's --token_file"
        return "this client sent no token; give it a `token` or a `token_file`"

    def _read(self, file: File) -> str:
        self._next_read = time.monotonic() + _REREAD_SECONDS
        for line in Path(file).read_text("utf-8-sig", "replace").split("\n"):
            if (token := line.strip()) and not token.startswith("#"):
                return _checked(token, f"the token in {file}")
        raise ValueError(f"{file} holds no token, only blank lines or # comments")


def _checked(token: str, what: str) -> str:
    if not (token.isascii() and token.isprintable()):
        raise ValueError(f"{what} is not printable ASCII")
    return token


@dataclass(frozen=True, kw_only=True)
class Tls:
    """Paths of PEM files. Each new connection uses their current contents."""

    # The authorities that may sign the server's certificate. None: gRPC's default ones.
    ca_file: File | None = None
    # For mutual TLS, both of these.
    cert_file: File | None = None
    key_file: File | None = None
    # The name to expect in the server's certificate. None: the address's host.
    server_name: str | None = None

    def __post_init__(self) -> None:
        if bool(self.cert_file) != bool(self.key_file):
            raise ValueError("a TLS certificate and its key must be given together")


class Pem(NamedTuple):
    """In the order of grpc.ssl_channel_credentials()."""

    authorities: bytes | None = None
    key: bytes | None = None
    chain: bytes | None = None


class TlsFiles:
    """The last good contents of a client's TLS files."""

    def __init__(self, tls: Tls) -> None:
        self._tls = tls
        self._pem = Pem()
        self._read_authorities()
        self._read_identity()
        self._next_read = time.monotonic() + _REREAD_SECONDS
        self._last_faults: list[str] = []

    def current(self) -> Pem:
        if time.monotonic() >= self._next_read:
            self._next_read = time.monotonic() + _REREAD_SECONDS
            faults = []
            for read in (self._read_authorities, self._read_identity):
                try:
                    read()
                except (OSError, ValueError) as fault:
                    faults.append(str(fault))
            if faults and faults != self._last_faults:
                _log.warning("%s; the last good TLS files stay in use", "; ".join(faults))
            self._last_faults = faults
        return self._pem

    def _read_authorities(self) -> None:
        if not (file := self._tls.ca_file) or (text := _read_pem(file)) == self._pem.authorities:
            return
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(file)
        except ssl.SSLError as fault:
            raise ValueError(f"{file} holds no whole certificates in PEM form ({fault})") from None
        # OpenSSL read the file itself, so it may have checked a later version.
        self._pem = self._pem._replace(authorities=_unchanged(file, text))

    def _read_identity(self) -> None:
        chain_file, key_file = self._tls.cert_file, self._tls.key_file
        if not chain_file or not key_file:
            return
        chain, key = _read_pem(chain_file), _read_pem(key_file)
        if (chain, key) == (self._pem.chain, self._pem.key):
            return
        try:
            # With no password given, OpenSSL would ask for one at the terminal.
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(chain_file, key_file, "")
        except ssl.SSLError as fault:
            raise ValueError(
                f"{chain_file} and {key_file} are not a certificate and its unencrypted key in PEM "
                f"form ({fault})"
            ) from None
        chain, key = _unchanged(chain_file, chain), _unchanged(key_file, key)
        self._pem = self._pem._replace(chain=chain, key=key)


def _read_pem(file: File) -> bytes:
    text = Path(file).read_bytes()
    if not text.strip():
        raise ValueError(f"{file} is empty, and should hold PEM")
    # OpenSSL would take a BEGIN line that was cut short for a comment.
    if b"-----BEGIN".startswith(text.strip().rpartition(b"\n")[2][:10]):
        raise ValueError(f"{file} ends in the middle of a PEM block")
    return text


def _unchanged(file: File, text: bytes) -> bytes:
    if Path(file).read_bytes() != text:
        raise ValueError(f"{file} changed while it was read")
    return text
