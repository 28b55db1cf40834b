"""The commands that run one node, or one rank of it."""

from typing import TYPE_CHECKING, Annotated

import typer

from baton.commands.preparing import prepare
from baton.flags import option, with_settings
from common.settings import DEFAULT_URL, DiscoverySettings, LogSettings, ModelSettings, NodeSettings, SecuritySettings

if TYPE_CHECKING:
    from common.messages import RoleName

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


def add_node_command(app: typer.Typer, name: "RoleName", panel: str) -> None:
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
        rendezvous_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
    ) -> None:
        prepare(name if rank is None else f"{name} rank {rank}", common, logs)
        from baton.duties import DUTIES
        from baton.peers import config_server_of, masters_at, with_local_token
        from baton.ranks import all_ranks, one_rank
        from node_runtime.probes import Probes
        from node_runtime.process import Rank

        config_server = config_server_of(discovery, security)
        masters = masters_at(urls or ([] if config_server else [DEFAULT_URL]), "--master", security)
        security = with_local_token(security, masters)
        probes = Probes(probe_listen, security)
        if rank is None:
            seat, settings = all_ranks(name, settings, security, common, logs)
        else:
            seat = one_rank(rank, settings, security, rendezvous_fd)
        process = Rank(seat, common, settings, security, probes)
        if seat.place.leads:
            process.lead(name, DUTIES, masters, config_server)
        process.follow()
