"""The metrics of nodes and queues. They are read at each scrape, so a node's series disappear when it leaves."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from baton_common.protocol.messages import RoleName
from pd_master.cluster.registry import NodeRecord
from pd_master.serving.async_dispatcher import AsyncDispatcher
from pd_master.serving.models import ServedModels


class ClusterGauges(Collector):
    def __init__(self, models: ServedModels) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        yield from _for_scaling(self._models.named(None).cluster)
        nodes = GaugeMetricFamily("baton_model_nodes", "Nodes of each model.", labels=["model"])
        queued = GaugeMetricFamily("baton_model_queued_requests", "Requests that wait, by model.", labels=["model"])
        for model in self._models:
            nodes.add_metric([model.name], len(model.cluster.registry))
            queued.add_metric([model.name], model.cluster.queued)
        yield from (nodes, queued, *_by_node([node for _, node in self._models.nodes()]))


def _for_scaling(cluster: AsyncDispatcher) -> Iterator[Metric]:
    yield GaugeMetricFamily("baton_queued_requests", "Requests that wait for a node.", cluster.queued)

    counts = GaugeMetricFamily("baton_nodes", "Nodes in the cluster.", labels=["role"])
    present = Counter(node.role for node in cluster.registry)
    for role in get_args(RoleName):
        counts.add_metric([role], present[role])
    yield counts

    wanted = GaugeMetricFamily("baton_nodes_wanted", "Nodes that the load calls for.", labels=["role"])
    for role, count in cluster.wanted_nodes().items():
        wanted.add_metric([role], count)
    yield wanted


def _by_node(nodes: list[NodeRecord]) -> Iterator[Metric]:
    for name, description, values in (
        ("running", "Sequences on the node, waiting ones included.", [node.load.running for node in nodes]),
        ("waiting", "Sequences that wait for their turn or for pages.", [node.load.waiting for node in nodes]),
        ("transfers", "Handoffs and migrations under way.", [node.load.transfers for node in nodes]),
        ("kv_unreachable_from", "Nodes that cannot send it KV.", [len(node.unreachable_from) for node in nodes]),
    ):
        gauge = GaugeMetricFamily(f"baton_node_{name}", description, labels=["node", "role"])
        for node, value in zip(nodes, values, strict=True):
            gauge.add_metric([node.id, node.role], value)
        yield gauge

    pages = GaugeMetricFamily("baton_node_pages", "KV pages by state.", labels=["node", "role", "state"])
    for node in nodes:
        for state, count in asdict(node.load.fullest_pool).items():
            if state != "total":
                pages.add_metric([node.id, node.role, state], count)
    yield pages

    labels = ["node", "role", "rank", "part"]
    times = CounterMetricFamily("baton_rank_step_seconds", "Each rank's time in steps, by part.", labels=labels)
    for node in nodes:
        for rank, time in enumerate(node.load.rank_times):
            times.add_metric([node.id, node.role, str(rank), "compute"], time.compute_s)
            times.add_metric([node.id, node.role, str(rank), "communication"], time.communication_s)
    yield times
