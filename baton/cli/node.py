"""The commands that run one node, or one rank of it."""

from dataclasses import replace
from typing import Annotated

import typer

from baton import unused_flags
from baton.cli.passthrough import PassthroughCliCommand
from baton.cli.peers import config_server_endpoint, master_endpoints, with_local_token
from baton.cli.startup import init_process
from baton.flags import option, with_settings
from baton.launcher import parent_watch
from baton.launcher.settings import RoleParallelSettings
from baton_common.errors import SetupError
from baton_common.protocol.messages import RoleName
from baton_common.settings import (
    DEFAULT_URL,
    DiscoverySettings,
    EngineKind,
    ExternalEngineSettings,
    LogSettings,
    ModelSettings,
    NodeSettings,
    SecuritySettings,
)

ROLE_HELP: dict[RoleName, str] = {
    "prefill": "Run a prefill node, which computes prompts and sends their KV to decode nodes.",
    "decode": "Run a decode node, which receives KV and generates the output tokens.",
    "unified": "Run a unified node, which does both prefill and decode.",
}
_Masters = Annotated[list[str] | None, option("master", "URL", f"A master; repeat for several. Default: {DEFAULT_URL}")]
_Rank = Annotated[int | None, option("rank", "N", "Run only this rank of the node. Default: all, on this host.", min=0)]
_AddAs = Annotated[str | None, option("add_as", "NAME", "Add MODEL to the master's models, under this name.")]
_ProbeListen = Annotated[str | None, option("probe_listen", "HOST:PORT", "Serve /liveness and /health there.")]


def add_node_commands(app: typer.Typer, panel: str) -> None:
    """Only a unified node can run another engine, so the other two commands have no backend flags."""
    for role in ("prefill", "decode"):
        command = with_settings(_run_node, role=role, backend=ExternalEngineSettings(EngineKind.BATON))
        app.command(role, help=ROLE_HELP[role], rich_help_panel=panel)(command)
    command = with_settings(_run_node, role="unified")
    app.command("unified", help=ROLE_HELP["unified"], rich_help_panel=panel, cls=PassthroughCliCommand)(command)


def _run_node(
    role: RoleName,
    model: ModelSettings,
    settings: NodeSettings,
    backend: ExternalEngineSettings,
    discovery: DiscoverySettings,
    security: SecuritySettings,
    logs: LogSettings,
    urls: _Masters = None,
    add_as: _AddAs = None,
    rank: _Rank = None,
    probe_listen: _ProbeListen = None,
    rendezvous_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    init_process(role if rank is None else f"{role} rank {rank}", logs)
    from baton.launcher.backend_choice import choose_backend
    from baton.transformers_import import import_transformers
    from baton_common.checkpoint import Checkpoint
    from node_runtime.health_server import HealthServer

    if is_standalone := parent_watch.launcher_socket() is None:
        unused_flags.check_model(model)
        if role != "unified":
            unused_flags.check_split_variables(role, settings)
    config_server = config_server_endpoint(discovery, security)
    masters = master_endpoints(urls or ([] if config_server else [DEFAULT_URL]), "--master", security)
    security = with_local_token(security, masters)
    health, checkpoint = HealthServer(probe_listen, security), Checkpoint(model)
    if add_as is not None and not (add_as.strip() and add_as.isprintable()):
        raise SetupError(f"--add-as takes the model's name in the API, not {add_as!r}.")
    added = None if add_as is None else checkpoint.added_as(add_as)
    import_transformers(checkpoint, builds_model=backend.backend_url is None)
    if rank is not None and backend.backend == EngineKind.AUTO:
        backend = replace(backend, backend=EngineKind.BATON)
    backend = choose_backend(checkpoint, settings, backend, security.tls_ca)
    if is_standalone:
        unused_flags.check_node(settings, backend, settings.ranks)
        unused_flags.check_devices_are_used(settings, backend)
    if backend.backend != EngineKind.BATON:
        from external_node.process import ExternalNodeProcess

        if rank is not None:
            raise SetupError(f"{backend.backend} starts its own ranks, on one host; --rank and Ray cannot place them.")
        settings = replace(settings, threads=settings.threads or settings.cores)
        ExternalNodeProcess(checkpoint, settings, backend, security, masters, config_server, health, added).run()
        return

    from baton.launcher.placement.numa_layout import domain_of, fit_to_domains, place_process
    from baton.launcher.ranks import all_ranks, one_rank
    from baton.role_hooks import role_hooks
    from model_engine.backends import device_of
    from node_runtime.process import RankRuntime

    if is_standalone:
        own_ranks = range(settings.ranks) if rank is None else [rank]
        unused_flags.note_memory_flag(settings, [device_of(settings, each) for each in own_ranks])
        for each in own_ranks:
            domain_of(settings, each)  # so that a wrong number is reported before any rank starts
        if rank is None and settings.ranks > 1:
            settings = fit_to_domains(checkpoint, settings, RoleParallelSettings(), {role: 1})
    if rank is None:
        launch, settings = all_ranks(role, settings, security, model, logs)
    else:
        launch = one_rank(rank, settings, security, rendezvous_fd)
    settings = place_process(settings, launch.layout.rank)
    process = RankRuntime(launch, checkpoint, settings, security, health)
    if launch.layout.leads:
        process.lead(role, role_hooks, masters, config_server, added)
    process.follow()
