"""Which clusters are possible, and the shape and the devices of each of their nodes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from baton.launcher.replicas import Replica
from baton.launcher.settings import LayoutSettings
from baton_common.errors import SetupError
from baton_common.net.listeners import kv_addresses, parse_address
from baton_common.protocol.messages import RoleName
from baton_common.protocol.scaling import RoleCounts
from baton_common.settings import BackendName, BackendSettings, NodeSettings

PAIR: RoleCounts = {"prefill": 1, "decode": 1}
UNIFIED: RoleCounts = {"unified": 1}


def can_serve(roles: Iterable[RoleName]) -> bool:
    present = set(roles)
    return "unified" in present or {"prefill", "decode"} <= present


def spans_cards(backend: BackendSettings, devices: Iterable[str]) -> bool:
    """llama.cpp has no ranks, and itself divides a model among the cards that it is given."""
    return backend.backend == BackendName.LLAMA_CPP and all(name.startswith("cuda:") for name in devices)


class ClusterLayout:
    def __init__(self, node: NodeSettings, sides: LayoutSettings, backend: BackendSettings | None = None) -> None:
        self._node = node
        self._backend = backend or BackendSettings(BackendName.BATON)
        self._of_role: dict[RoleName, NodeSettings] = {
            "prefill": replace(node, tp=sides.prefill_tp or node.tp, pp=sides.prefill_pp or node.pp),
            "decode": replace(node, tp=sides.decode_tp or node.tp, pp=sides.decode_pp or node.pp),
            "unified": node,
        }
        self._devices = [] if node.devices is None else [name.strip() for name in node.devices.split(",")]
        if not all(self._devices):
            raise SetupError(f"--devices takes names with commas between, such as cpu,cuda:0, not {node.devices!r}.")

    @property
    def default_counts(self) -> RoleCounts:
        return PAIR if self._backend.backend == BackendName.BATON else UNIFIED

    def most_ranks(self, counts: RoleCounts) -> int:
        return max(self._of_role[role].ranks for role, count in counts.items() if count)

    def check(self, counts: RoleCounts) -> None:
        if self._backend.backend != BackendName.BATON and (counts.get("prefill") or counts.get("decode")):
            raise SetupError(f"With {self._backend.backend} no KV moves, so all nodes are --unified ones.")
        if self._backend.backend_url is not None and sum(counts.values()) > 1:
            raise SetupError("The engine at --backend-url makes one node; join others with `baton unified`.")
        if not can_serve(role for role, count in counts.items() if count):
            raise SetupError("A cluster needs both --prefill and --decode nodes, or --unified ones.")
        if kv_addresses(self._node)[1].port and sum(counts.values()) > 1:
            raise SetupError("Several nodes cannot share a port; give --advertise only a host.")
        groups = sum(count for role, count in counts.items() if self._of_role[role].ranks > 1)
        meeting = self._node.tp_master_addr
        if meeting is not None and parse_address(meeting, "--tp-master-addr").port and groups > 1:
            raise SetupError("Several nodes cannot share a port; give --tp-master-addr only a host.")

    def add_replicas(self, replicas: list[Replica], counts: RoleCounts) -> list[Replica]:
        """Those that are missing. Each rank gets the first of the least used devices, which deals them in turn."""
        use = Counter(turn for replica in replicas for turn in replica.device_turns)

        def deal() -> int:
            use[turn := min(range(len(self._devices)), key=use.__getitem__)] += 1
            return turn

        added = []
        for role in (Counter(counts) - Counter(replica.role for replica in replicas)).elements():
            settings = self._of_role[role]
            share = max(1, len(self._devices) // sum(counts.values()))
            wanted = share if spans_cards(self._backend, self._devices) else settings.ranks
            turns = tuple(deal() for _ in range(wanted if self._devices else 0))
            devices = ",".join(self._devices[turn] for turn in turns)
            added.append(Replica(role, replace(settings, devices=devices or None), turns))
        return added
