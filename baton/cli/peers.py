"""Turns a command's URL flags into endpoints of masters and config servers, and calls a master."""

from dataclasses import replace
from typing import Any

from baton.launcher.token_file import published_token
from baton_common.errors import SetupError, first_line
from baton_common.net.cluster_token import ClusterToken
from baton_common.net.endpoint import CALL_ERRORS, HttpEndpoint, why_unreachable
from baton_common.net.http import client_tls_context
from baton_common.protocol.codec import ProtocolError
from baton_common.settings import DiscoverySettings, SecuritySettings

_REPLY_TIMEOUT_S = 3600.0  # the master replies to a drain only when it has finished


def master_endpoints(urls: list[str], flag: str, security: SecuritySettings) -> list[HttpEndpoint]:
    """One value may list several URLs with commas or spaces between, as an environment variable must."""
    return [_endpoint(url, flag, security) for text in urls for url in text.replace(",", " ").split() or [text]]


def config_server_endpoint(discovery: DiscoverySettings, security: SecuritySettings) -> HttpEndpoint | None:
    return None if discovery.config_server is None else _endpoint(discovery.config_server, "--config-server", security)


def with_local_token(security: SecuritySettings, masters: list[HttpEndpoint]) -> SecuritySettings:
    """Without --cluster-token, uses the token that a `baton serve` on this machine has published for a master."""
    published = (published_token(master.address) for master in masters)
    return replace(security, cluster_token=security.cluster_token or next(filter(None, published), None))


def call_master(url: str, path: str, content: Any, security: SecuritySettings, api_key: str | None) -> bytes:
    master = _endpoint(url, "--url", security)
    token = ClusterToken(with_local_token(security, [master]).cluster_token)
    try:
        return master.call(path, content, token, _REPLY_TIMEOUT_S, api_key)
    except ProtocolError as error:
        raise SetupError(f"The master at {master} refused: {first_line(error)}.") from error
    except CALL_ERRORS as error:
        raise SetupError(f"Cannot reach a master at {master}: {why_unreachable(error)}.") from error


def _endpoint(url: str, flag: str, security: SecuritySettings) -> HttpEndpoint:
    if security.tls_ca is not None:
        client_tls_context(security.tls_ca)  # so that a bad file is reported now
    return HttpEndpoint.parse(url, flag, security.tls_ca)
