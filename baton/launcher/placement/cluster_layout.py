"""Validates a cluster's node counts, and gives each node its TP and PP sizes, its devices and its NUMA domains."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from baton.launcher.replicas import SupervisedNode
from baton.launcher.settings import RoleParallelSettings
from baton_common.errors import SetupError
from baton_common.net.listeners import kv_addresses, parse_address
from baton_common.protocol.messages import RoleName
from baton_common.protocol.scaling import RoleCounts
from baton_common.settings import EngineKind, ExternalEngineSettings, NodeSettings
from baton_common.system.numa import named_domains

PAIR: RoleCounts = {"prefill": 1, "decode": 1}
UNIFIED: RoleCounts = {"unified": 1}


def can_serve(roles: Iterable[RoleName]) -> bool:
    present = set(roles)
    return "unified" in present or {"prefill", "decode"} <= present


def spans_gpus(backend: ExternalEngineSettings, devices: Iterable[str]) -> bool:
    """Whether one process uses all these GPUs. llama.cpp has no ranks, and splits a model among GPUs itself."""
    return backend.backend == EngineKind.LLAMA_CPP and all(name.startswith("cuda:") for name in devices)


class ReplicaPlacer:
    def __init__(
        self,
        node: NodeSettings,
        per_role: RoleParallelSettings,
        backend: ExternalEngineSettings | None = None,
        *,
        generates: bool = True,
    ) -> None:
        self._node = node
        self.weights_version = node.weights_version  # of the replicas that are added
        self._generates = generates
        self._backend = backend or ExternalEngineSettings(EngineKind.BATON)
        self._of_role: dict[RoleName, NodeSettings] = {
            "prefill": replace(node, tp=per_role.prefill_tp or node.tp, pp=per_role.prefill_pp or node.pp),
            "decode": replace(node, tp=per_role.decode_tp or node.tp, pp=per_role.decode_pp or node.pp),
            "unified": node,
        }
        self._devices = [] if node.devices is None else [name.strip() for name in node.devices.split(",")]
        if not all(self._devices):
            raise SetupError(f"--devices takes names with commas between, such as cpu,cuda:0, not {node.devices!r}.")

    @property
    def default_counts(self) -> RoleCounts:
        return PAIR if self._backend.backend == EngineKind.BATON else UNIFIED

    def most_ranks(self, counts: RoleCounts) -> int:
        return max(self._of_role[role].ranks for role, count in counts.items() if count)

    def check(self, counts: RoleCounts) -> None:
        if self._backend.backend != EngineKind.BATON and (counts.get("prefill") or counts.get("decode")):
            raise SetupError(f"With {self._backend.backend} no KV moves, so all nodes are --unified ones.")
        if not self._generates and (counts.get("prefill") or counts.get("decode")):
            raise SetupError("An embedding or reranking model moves no KV, so all its nodes are --unified ones.")
        if self._backend.backend_url is not None and sum(counts.values()) > 1:
            raise SetupError("The engine at --backend-url makes one node; join others with `baton unified`.")
        if not can_serve(role for role, count in counts.items() if count):
            raise SetupError("A cluster needs both --prefill and --decode nodes, or --unified ones.")
        if kv_addresses(self._node)[1].port and sum(counts.values()) > 1:
            raise SetupError("Several nodes cannot share a port; give --advertise only a host.")
        groups = sum(count for role, count in counts.items() if self._of_role[role].ranks > 1)
        rendezvous = self._node.tp_master_addr
        if rendezvous is not None and parse_address(rendezvous, "--tp-master-addr").port and groups > 1:
            raise SetupError("Several nodes cannot share a port; give --tp-master-addr only a host.")

    def add_replicas(self, replicas: list[SupervisedNode], counts: RoleCounts) -> list[SupervisedNode]:
        """The replicas to add to reach `counts`. Each rank gets the least used device, so they go round robin."""
        use = Counter(index for replica in replicas for index in replica.device_indices)

        def next_device() -> int:
            use[index := min(range(len(self._devices)), key=use.__getitem__)] += 1
            return index

        added: list[SupervisedNode] = []
        for role in (Counter(counts) - Counter(replica.role for replica in replicas)).elements():
            settings = replace(self._of_role[role], weights_version=self.weights_version)
            share = max(1, len(self._devices) // sum(counts.values()))
            wanted = share if spans_gpus(self._backend, self._devices) else settings.ranks
            indices = tuple(next_device() for _ in range(wanted if self._devices else 0))
            devices = ",".join(self._devices[index] for index in indices)
            numa = self._next_domains(role, [*replicas, *added]) or settings.numa
            added.append(SupervisedNode(role, replace(settings, devices=devices or None, numa=numa), indices))
        return added

    def _next_domains(self, role: RoleName, replicas: Sequence[SupervisedNode]) -> str:
        """The --numa of a new node: for each rank, the domain with the fewest ranks of its role, and then of any."""
        # Decode nodes start from the other end, so that the oldest nodes, which a smaller cluster keeps, are apart.
        domains = named_domains(self._node.numa)[:: -1 if role == "decode" else 1]
        use = Counter(number for each in replicas for number in named_domains(each.settings.numa))
        own = Counter(number for each in replicas if each.role == role for number in named_domains(each.settings.numa))
        chosen = []
        for _ in range(self._of_role[role].ranks if domains else 0):
            chosen.append(domain := min(domains, key=lambda number: (own[number], use[number])))
            own[domain] += 1
            use[domain] += 1
        return ",".join(map(str, chosen))
