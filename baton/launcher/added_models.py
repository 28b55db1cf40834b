"""The further models of `baton serve --add-model`. Each entry is one `baton unified` on this host."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import fields, replace

from baton.flags import variable_name
from baton.launcher.children import ChildSpec
from baton.launcher.placement.local_hosts import LocalNodeProcess
from baton.launcher.replicas import AddedModelNode, NodeProcessHandle, SupervisedNode
from baton_common.errors import SetupError
from baton_common.settings import ExternalEngineSettings, ModelSettings, NodeSettings

_ENTRY = re.compile(r"\s*(?:(?P<name>[^\s='\"]+)=)?(?P<line>.*)", re.DOTALL)
# The variables for the first model and its nodes, which would be wrong for another.
_NOT_INHERITED = {
    variable_name(field.name): None
    for group in (ModelSettings, NodeSettings, ExternalEngineSettings)
    for field in fields(group)
}


def added_model_nodes(entries: Sequence[str], model: ModelSettings, node: NodeSettings) -> list[AddedModelNode]:
    """Together they get half of the host's memory that the first model's KV leaves, unless an entry says otherwise."""
    nodes = []
    for entry in entries:
        name, source, flags = _parse(entry)
        fraction = (1 - node.kv_memory_fraction) / (2 * len(entries))
        defaults = f"--add-as={name}", f"--cache-dir={model.cache_folder}", f"--kv-memory-fraction={fraction}"
        nodes.append(AddedModelNode("unified", NodeSettings(), name=name, source=source, flags=(*defaults, *flags)))
    return nodes


def _parse(entry: str) -> tuple[str, str, list[str]]:
    form = f"--add-model takes '[NAME=]MODEL [FLAGS]', not {entry!r}"
    parts = _ENTRY.fullmatch(entry)
    assert parts is not None
    try:
        source, *flags = shlex.split(parts["line"]) or ["-"]
    except ValueError as error:
        raise SetupError(f"{form}: {str(error).lower()}.") from error
    if entry.lstrip().startswith("-") or source.startswith("-"):
        raise SetupError(f"{form}.")
    return parts["name"] or source, source, flags


class AddedModelHosts:
    """A `HostProvider` that leaves devices and memory to each node's own flags."""

    def __init__(self, command: Callable[[Sequence[str]], ChildSpec]) -> None:
        self._command = command

    def require_capacity(self, starting: Sequence[SupervisedNode], stopping: Sequence[SupervisedNode]) -> None:
        """Only the node itself can tell."""

    def start(self, starting: Sequence[SupervisedNode], replicas: Sequence[SupervisedNode]) -> list[NodeProcessHandle]:
        return [self._start(replica) for replica in starting]

    def _start(self, replica: SupervisedNode) -> NodeProcessHandle:
        assert isinstance(replica, AddedModelNode)
        child = self._command([replica.source, *replica.flags])
        return LocalNodeProcess(replace(child, environment={**_NOT_INHERITED, **child.environment}), replica.settings)
