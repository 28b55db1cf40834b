"""`baton serve`: a whole cluster on this machine."""

import logging
import signal
import sys
from dataclasses import replace

from baton.children import Children
from baton.flags import to_arguments
from baton.welcome import POLL_S, is_ready, welcome
from common.checkpoint import Checkpoint
from common.errors import SetupError
from common.host import usable_cores
from common.messages import Address
from common.network import kv_addresses, listen, url_of
from common.settings import MasterSettings, ModelSettings, NodeSettings
from model_engine.models import model_family

log = logging.getLogger(__name__)


def serve_locally(counts: dict[str, int], model: ModelSettings, master: MasterSettings, node: NodeSettings) -> None:
    roles = [role for role, count in counts.items() for _ in range(count)]
    if "unified" not in roles and not {"prefill", "decode"} <= set(roles):
        raise SetupError("A cluster needs both --prefill and --decode nodes, or --unified ones.")
    if kv_addresses(node)[1].port and roles.count("decode") > 1:
        raise SetupError("Several decode nodes cannot share a port; give --advertise only a host.")
    master = replace(master, served_model_name=master.served_model_name or model.model)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: sys.exit(0))

    with Children() as children:
        # Bound here, so that a busy port is known before any download.
        with listen(Address(master.host, master.port), "--port") as listener:
            url = url_of(listener)
            model = _download(model)
            log.info("starting a master and %s", ", ".join(f"{n} {role}" for role, n in counts.items() if n))
            handover = [f"--listen-fd={listener.fileno()}", f"--expected-nodes={len(roles)}"]
            children.start("master", [*to_arguments(model, master), *handover], inherit=[listener.fileno()])
        for role, settings in zip(roles, divide_machine(node, len(roles), usable_cores()), strict=True):
            children.start(role, [*to_arguments(model, settings), f"--master={url}"])

        while not is_ready(url):
            if ended := children.next_exit(POLL_S):
                raise SetupError(ended.reason)
        welcome(url, str(master.served_model_name), bool(master.chat_template) or Checkpoint(model).has_chat_template)
        _watch(children)


def divide_machine(settings: NodeSettings, nodes: int, cores: int) -> list[NodeSettings]:
    shares = [max(1, cores // nodes + (index < cores % nodes)) for index in range(nodes)]
    fraction = settings.kv_memory_fraction / nodes
    return [replace(settings, threads=settings.threads or share, kv_memory_fraction=fraction) for share in shares]


def _download(model: ModelSettings) -> ModelSettings:
    """Fetches the model once, and returns settings that name its folders, so all children see one revision."""
    log.info("looking for %s", model.model)
    checkpoint = Checkpoint(model)
    model_family(checkpoint)
    log.info("the weights are %.0f MB", sum(file.stat().st_size for file in checkpoint.weight_files) / 1e6)
    folder, tokenizer_folder = checkpoint.folder.absolute(), checkpoint.tokenizer_folder.absolute()
    return replace(model, model=str(folder), tokenizer=str(tokenizer_folder), max_model_len=checkpoint.max_model_len)


def _watch(children: Children) -> None:
    while ended := children.next_exit(timeout_s=None):
        if ended.command == "master" or len(children) == 1:
            raise SetupError(ended.reason)
        log.error("%s", ended.reason)
