"""The commands that run one node, or one rank of it."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from baton.cli.passthrough import PassthroughCommand
from baton.cli.startup import prepare
from baton.flags import option, with_settings
from baton.launcher import parent_watch
from baton_common.errors import SetupError
from baton_common.settings import (
    DEFAULT_URL,
    BackendName,
    BackendSettings,
    DiscoverySettings,
    LogSettings,
    ModelSettings,
    NodeSettings,
    SecuritySettings,
)

if TYPE_CHECKING:
    from baton_common.protocol.messages import RoleName

NODES: dict["RoleName", str] = {
    "prefill": "Run a node that reads prompts.",
    "decode": "Run a node that writes answers.",
    "unified": "Run a node that does both.",
}
_Masters = Annotated[
    list[str] | None, option("master", "URL", f"A master; repeat it for several. Default: {DEFAULT_URL}")
]
_Rank = Annotated[int | None, option("rank", "N", "Run only this rank of the node. Default: all, on this host.", min=0)]
_Probes = Annotated[str | None, option("probe_listen", "HOST:PORT", "Answer /liveness and /health there.")]
_Descriptor = Annotated[int | None, typer.Option(hidden=True)]


def add_node_commands(app: typer.Typer, panel: str) -> None:
    for name in ("prefill", "decode"):
        _add_split_command(app, name, panel)

    @app.command(help=NODES["unified"], rich_help_panel=panel, cls=PassthroughCommand)
    @with_settings
    def unified(
        common: ModelSettings,
        settings: NodeSettings,
        backend: BackendSettings,
        discovery: DiscoverySettings,
        security: SecuritySettings,
        logs: LogSettings,
        urls: _Masters = None,
        rank: _Rank = None,
        probe_listen: _Probes = None,
        rendezvous_fd: _Descriptor = None,
    ) -> None:
        _run("unified", common, settings, backend, discovery, security, logs, urls, rank, probe_listen, rendezvous_fd)


def _add_split_command(app: typer.Typer, name: "RoleName", panel: str) -> None:
    @app.command(name, help=NODES[name], rich_help_panel=panel)
    @with_settings
    def node(
        common: ModelSettings,
        settings: NodeSettings,
        discovery: DiscoverySettings,
        security: SecuritySettings,
        logs: LogSettings,
        urls: _Masters = None,
        rank: _Rank = None,
        probe_listen: _Probes = None,
        rendezvous_fd: _Descriptor = None,
    ) -> None:
        own = BackendSettings(BackendName.BATON)
        _run(name, common, settings, own, discovery, security, logs, urls, rank, probe_listen, rendezvous_fd)


def _run(
    name: "RoleName",
    common: ModelSettings,
    settings: NodeSettings,
    backend: BackendSettings,
    discovery: DiscoverySettings,
    security: SecuritySettings,
    logs: LogSettings,
    urls: list[str] | None,
    rank: int | None,
    probe_listen: str | None,
    rendezvous_fd: int | None,
) -> None:
    prepare(name if rank is None else f"{name} rank {rank}", common, logs)
    from baton import unused_flags
    from baton.cli.peers import config_server_of, masters_at, with_local_token
    from baton.launcher.backend_choice import choose_backend
    from baton_common.checkpoint import Checkpoint
    from node_runtime.health_server import HealthServer

    if is_by_hand := parent_watch.hold() is None:
        unused_flags.check_model(common)
        if name != "unified":
            unused_flags.check_split_variables(name, settings)
    config_server = config_server_of(discovery, security)
    masters = masters_at(urls or ([] if config_server else [DEFAULT_URL]), "--master", security)
    security = with_local_token(security, masters)
    probes, checkpoint = HealthServer(probe_listen, security), Checkpoint(common)
    if rank is not None and backend.backend == BackendName.AUTO:
        backend = replace(backend, backend=BackendName.BATON)
    backend = choose_backend(checkpoint, settings, backend, security.tls_ca)
    if is_by_hand:
        unused_flags.check_node(settings, backend, settings.ranks)
        unused_flags.check_devices_are_used(settings, backend)
    if backend.backend != BackendName.BATON:
        from external_node.process import ExternalNodeProcess

        if rank is not None:
            raise SetupError(f"{backend.backend} starts its own ranks, on one host; --rank and Ray cannot place them.")
        settings = replace(settings, threads=settings.threads or settings.cores)
        ExternalNodeProcess(checkpoint, settings, backend, security, masters, config_server, probes).run()
        return

    from baton.launcher.ranks import all_ranks, one_rank
    from baton.role_hooks import ROLE_HOOKS
    from model_engine.backends import device_of
    from node_runtime.process import RankProcess

    if is_by_hand:
        own_ranks = range(settings.ranks) if rank is None else [rank]
        unused_flags.note_memory_flag(settings, [device_of(settings, each) for each in own_ranks])
    if rank is None:
        seat, settings = all_ranks(name, settings, security, common, logs)
    else:
        seat = one_rank(rank, settings, security, rendezvous_fd)
    process = RankProcess(seat, checkpoint, settings, security, probes)
    if seat.layout.leads:
        process.lead(name, ROLE_HOOKS, masters, config_server)
    process.follow()
