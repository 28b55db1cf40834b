"""Addresses as people type them, and sockets that listen on them."""

import errno
import ipaddress
import resource
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from baton_common.errors import SetupError
from baton_common.protocol.messages import Address
from baton_common.settings import NodeSettings, SecuritySettings

# A peer that takes no byte for this long is cut off: a client that stops reading must not hold KV for ever.
_STALL_TIMEOUT_MS = 600_000
_ALL_INTERFACES = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # with the loopback address of each
_OPEN_FILE_LIMITS = 65536, 10240  # the second is what macOS allows, though it calls its hard limit infinite


def kv_addresses(settings: NodeSettings) -> tuple[Address, Address]:
    """The address that peers dial, and the one to listen on."""
    advertised = parse_address(settings.advertise, "--advertise")
    if advertised.host in _ALL_INTERFACES:
        raise SetupError(f"Other nodes cannot dial {advertised.host}; give it to --kv-listen, and --advertise a host.")
    if settings.kv_listen is None:
        return advertised, advertised
    local = parse_address(settings.kv_listen, "--kv-listen")
    return advertised, Address(local.host, local.port or advertised.port)


def parse_address(text: str, flag: str) -> Address:
    """Reads `HOST[:PORT]`. A missing port is 0."""
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.netloc == text:
            return Address(parts.hostname, parts.port or 0)
    except ValueError:
        pass
    raise SetupError(f"{flag} takes HOST or HOST:PORT, not {text!r}.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(address: Address, flag: str, security: SecuritySettings) -> socket.socket:
    """Every port of Baton's is opened here, so none is opened to strangers by mistake."""
    raise_open_files_limit()  # for the peers that will come, here or in the child that inherits the port
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        hosts = {str(found[4][0]) for found in socket.getaddrinfo(address.host or "0.0.0.0", None, family)}
        if not (security.cluster_token or security.insecure or all(map(is_loopback, hosts))):
            raise SetupError(f"Other machines could reach {address.host!r}; give --cluster-token, or --insecure.")
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SetupError(f"Port {address.port} on {address.host} is in use; pick another with {flag}.") from error
        reason = str(getattr(error, "strerror", "it is not a host name")).partition(" (while")[0]
        where = f"host {address.host!r}" + (f", port {address.port}" if address.port else "")
        raise SetupError(f"Cannot listen on {where}: {reason}.") from error
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALL_TIMEOUT_MS)
    return listener


def local_address(listener: socket.socket) -> Address:
    """Where this machine reaches the listener."""
    host, port, *_ = listener.getsockname()
    return Address(_ALL_INTERFACES.get(host, host), port)


def raise_open_files_limit() -> int:
    """The usual soft limit of 1,024 is only there for `select`. Returns the limit that holds now."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _OPEN_FILE_LIMITS[0]
    for wanted in _OPEN_FILE_LIMITS:
        limit = max(soft, wanted if hard == resource.RLIM_INFINITY else min(wanted, hard))
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return limit
    return soft
