"""Decides who may use a server that has no token."""

import ipaddress
import os
import re
import socket
import struct
from collections.abc import Iterable

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from casstore.server._errors import http_error, response_to
from casstore.server._protocol import quoted

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^\[\]:]+?)\.?)(?::[0-9]*)?")

# Linux's sock_diag(7)
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST = 4, 20, 1
_HEADER = struct.Struct("=IHHII")
_QUERY = struct.Struct("=BBxxI36sIQ")  # family, protocol, states, endpoints, interface, cookie
_ENDPOINTS = struct.Struct("!HH16s16s")
_ANSWER = struct.Struct("=4x4s56xII")  # ports, user, inode
_ANY = -1 % 2**64


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


class Hosts:
    """The values of `Host` that a server answers to.

    A web page can point its own domain at this machine, and then read the answers. Its requests
    differ from others only in that `Host` names the page's domain.
    """

    def __init__(self, allowed: Iterable[str]) -> None:
        if isinstance(allowed, str):
            raise TypeError(f"allowed_hosts must be a list of names, such as [{allowed!r}]")
        self._names = {"localhost", socket.gethostname().lower()}
        for name in allowed:
            if not re.fullmatch(r"[\w.-]+", name):
                raise ValueError(f"{name!r} is not a host name: give it without a scheme or port")
            self._names.add(name.lower().removesuffix("."))

    def check(self, request: Request) -> None:
        local = _address((request.scope.get("server") or ("",))[0])
        for host in request.headers.getlist("host"):
            if not self._allows(host, on_loopback=local is not None and local.is_loopback):
                problem = (
                    f"this server has no token, so it does not answer to the Host {quoted(host)}: "
                    "use its IP address, or start it with a token or with --allow-host"
                )
                raise http_error(403, PermissionError, problem)

    def _allows(self, host: str, *, on_loopback: bool) -> bool:
        if not (match := _HOST.fullmatch(host.lower())):
            return False
        if (name := match[1] or match[2]) in self._names:
            return True
        if (address := _address(name)) is not None:
            return address.is_loopback or address.is_unspecified or not on_loopback
        # Nobody can register a name without a dot, such as a cluster's `node17`.
        return not on_loopback and "." not in host


def user_of(local: tuple[str, int], remote: tuple[str, int]) -> int | None:
    """Return the user whose open TCP socket has these endpoints, or None if that is unknown."""
    family = socket.AF_INET6 if ":" in local[0] else socket.AF_INET
    try:
        addresses = (socket.inet_pton(family, host) for host, _ in (local, remote))
        endpoints = _ENDPOINTS.pack(local[1], remote[1], *addresses)
        query = _QUERY.pack(family, socket.IPPROTO_TCP, _ANY >> 32, endpoints, 0, _ANY)
        header = _HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _REQUEST, 0, 0)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(header + query)
            answer = kernel.recv(4096, socket.MSG_DONTWAIT)  # it was queued during the send
    except (AttributeError, OSError):  # AF_NETLINK exists only on Linux
        return None
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    ports, user, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # Without an exact match, the kernel describes a listener. And it reports root for a socket
    # that has been closed, which has no inode.
    return user if inode and ports == endpoints[:4] else None


def require_known_users(listener: socket.socket) -> None:
    """Raise if this system does not say which user a loopback connection comes from."""
    local = listener.getsockname()[:2]
    if user_of(local, ("::" if ":" in local[0] else "0.0.0.0", 0)) != os.geteuid():
        raise ValueError(
            "this system does not say which user a connection comes from, so without a token "
            "every user of this machine could use the store: "
            "set CASSTORE_TOKEN, give --token-file, or give --no-auth"
        )


def for_own_user(app: ASGIApp) -> ASGIApp:
    """Wrap an app that is served on loopback, so that it refuses this machine's other users."""
    problem = (
        "this server has no token, so it serves only the user who started it: "
        "to admit others, start it with a token or with --no-auth"
    )

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] != "/health":
            ends = scope.get("client"), scope.get("server")
            if not (ends[0] and ends[1]) or user_of(ends[0], ends[1]) != os.geteuid():
                refusal = response_to(http_error(403, PermissionError, problem), "")
                return await refusal(scope, receive, send)
        return await app(scope, receive, send)

    return guarded
