"""Joins a Ray cluster as a driver. Ray is an optional dependency, so it is imported only then."""

import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import chdir, contextmanager

from baton.launcher.replicas import HostProvider, NodeCommand
from baton.launcher.settings import RaySettings
from baton_common.errors import SetupError, first_line
from baton_common.extras import import_extra
from baton_common.logs import adopt_logger
from baton_common.net.listeners import parse_address
from baton_common.protocol.messages import Address
from baton_common.settings import NodeSettings, SecuritySettings

_DIAL_TIMEOUT_S = 10.0
# Ray reads these variables when it is imported.
_VARIABLES = {
    "RAY_DEDUP_LOGS": "0",  # ranks log similar lines, which Ray would fold into one
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",  # the prefix would break --log-format json
    "RAY_NUM_REDIS_GET_RETRIES": "2",  # by default Ray retries a dead head for minutes
}


@contextmanager
def ray_hosts(
    settings: RaySettings, node: NodeSettings, bound: Address, security: SecuritySettings, command: NodeCommand
) -> Iterator[tuple[HostProvider, Address]]:
    """Yields the Ray cluster's hosts, and the address at which they reach a master that listens on `bound`."""
    _check(node)
    for name, value in _VARIABLES.items():
        os.environ.setdefault(name, value)
    ray = import_extra("ray", "ray", "--ray-address")
    if settings.ray_address != "auto":
        _check_reachable(settings.ray_address or "")
    adopt_logger("ray")
    logging.getLogger("ray").setLevel(max(logging.WARNING, logging.root.level))
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        with chdir("/"):  # actors import from the driver's folder first, where a user's file could shadow a module
            ray.init(settings.ray_address, configure_logging=False)
    except ray.exceptions.AuthenticationError as error:
        raise SetupError("Ray wants its own token; give it in RAY_AUTH_TOKEN or ~/.ray/auth_token.") from error
    except (ConnectionError, RuntimeError, ValueError) as error:
        if "No node info found" in str(error.__cause__):
            raise SetupError("This host is not part of the Ray cluster; run `ray start --address` on it.") from error
        raise SetupError(f"Cannot join Ray at {settings.ray_address}: {first_line(error).split('. ')[0]}.") from error
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)  # ray.init has replaced the handler
    try:
        from baton.launcher.on_ray.hosts import RayHostProvider

        hosts = RayHostProvider(settings, bound, security, command)
        yield hosts, hosts.master_address
    finally:
        ray.shutdown()


def _check(node: NodeSettings) -> None:
    if node.advertise != NodeSettings.advertise or node.kv_listen is not None:
        raise SetupError("On Ray each rank takes the address of its host; leave out --advertise and --kv-listen.")
    if "cuda:" in (node.devices or node.device):
        raise SetupError("Ray chooses the GPU of each rank; give the device as cuda, without a number.")


def _check_reachable(text: str) -> None:
    try:
        address = parse_address(text, "--ray-address")
    except SetupError:
        address = Address(text, 0)
    if not address.port:
        raise SetupError(f"--ray-address takes auto or the HOST:PORT of Ray's head, not {text!r}.")
    try:
        socket.create_connection(address, _DIAL_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        raise SetupError(f"Cannot reach Ray's head at {address}: {first_line(error)}.") from error
