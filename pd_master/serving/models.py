"""The models that a master serves: its own, and those that nodes add. Each has its own nodes and its own queue.

A node of an added model says where that model's files are whenever it registers. So a master that restarts, or a
second one, learns the models from the nodes, and keeps no list of them.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import NoReturn

from baton_common.checkpoint.pooling import Task
from baton_common.errors import SetupError
from baton_common.net.race import race
from baton_common.protocol.messages import AddedModel
from pd_master.cluster.registry import NodeRecord, RegistrationRefused
from pd_master.errors import RequestError, invalid, unavailable
from pd_master.serving.async_dispatcher import AsyncDispatcher
from pd_master.serving.input_processor import InputProcessor
from pd_master.serving.pooling import PoolingService
from pd_master.serving.service import GenerationService, InFlightRequests

logger = logging.getLogger(__name__)

_REJOIN_S = 1.5  # nodes that have lost a master try to reach it at least once a second
_KINDS: dict[Task, tuple[str, str]] = {  # what a model of each task is called, and its main route
    "generate": ("a text generation model", "/v1/chat/completions"),
    "embed": ("an embedding model", "/v1/embeddings"),
    "rerank": ("a reranking model", "/v1/rerank"),
}


@dataclass(eq=False)
class ServedModel:
    source: AddedModel | None  # None for the master's own
    processor: InputProcessor
    service: GenerationService
    cluster: AsyncDispatcher
    pooling: PoolingService | None = None  # if the model embeds or reranks
    in_flight: InFlightRequests = field(default_factory=InFlightRequests)

    @property
    def name(self) -> str:
        return self.processor.model_names[0]

    @property
    def task(self) -> Task:
        return self.pooling.config.task if self.pooling else "generate"


class ServedModels:
    """Iterates over the models that take requests, the master's own first."""

    def __init__(self, load: Callable[[AddedModel | None], ServedModel]) -> None:
        self._load = load
        self._models = [load(None)]
        self._own_names, self._own_task = self._models[0].processor.model_names, self._models[0].task
        self.started = asyncio.Event()  # set once the nodes of an earlier master have had time to join this one
        self._draining: set[ServedModel] = set()
        self._loading: dict[AddedModel | None, asyncio.Task[ServedModel]] = {}

    def __iter__(self) -> Iterator[ServedModel]:
        return (model for model in self._models if model not in self._draining)

    @property
    def takes_media(self) -> bool:
        return any(model.processor.takes_media for model in self)

    @property
    def max_model_len(self) -> int:
        return max(model.processor.tokenizer.max_model_len for model in self)

    def named(self, name: str | None) -> ServedModel:
        """A request that names no model means the first. An adapter's name means its base model."""
        for model in self:
            if name is None or name in model.processor.names:
                return model
        names = " or ".join(each for model in self for each in model.processor.names)
        raise RequestError(404, "model_not_found", f"model: this server runs {names}, not {name!r:.200}", "model")

    def first_for(self, task: Task) -> ServedModel | None:
        return next((model for model in self if model.task == task), None)

    def for_task(self, name: str | None, task: Task) -> ServedModel:
        """A request that names no model means the first that can do its task, but never a drained one's stand-in."""
        name = self._own_names[0] if name is None and task == self._own_task else name
        able = self.first_for(task)
        if (model := able if name is None and able else self.named(name)).task == task:
            return model
        (kind, route), (needed, _) = _KINDS[model.task], _KINDS[task]
        advice = f"such as {able.name}" if able else "which `baton serve --add-model` adds"
        raise invalid(
            "model", f"{model.name} is {kind}, for {route}; this route needs {needed}, {advice}", "wrong_task"
        )

    async def wait_for_rejoin(self, name: str | None) -> None:
        """Just after a restart, a request waits for its model's nodes rather than be refused."""
        while not self.started.is_set():
            with suppress(RequestError):
                if not self.named(name).cluster.registry.missing_roles:
                    return
            await asyncio.sleep(0.02)

    def nodes(self) -> list[tuple[ServedModel, NodeRecord]]:
        return [(model, node) for model in self._models for node in model.cluster.registry]

    def node(self, node_id: str) -> tuple[ServedModel, NodeRecord]:
        for model, node in self.nodes():
            if node.id == node_id:
                return model, node
        known = ", ".join(node.id for _, node in self.nodes()) or "none"
        raise RequestError(404, "node_not_found", f"There is no node {node_id!r:.100}; there are: {known}.", "node")

    async def model_for(self, source: AddedModel | None) -> ServedModel:
        """The model that a node registers for. A new one is served only after `add`, once it has that node."""
        source = None if source and source.name in self._own_names else source
        if (model := self._known(source)) is None:
            loaded = await self._load_once(source)
            model = self._known(source) or loaded  # another node may have added it meanwhile
        if model in self._draining:
            raise RegistrationRefused("its model is being drained")
        for other in self._models:
            if other.name != model.name and (taken := set(other.processor.names) & set(model.processor.names)):
                raise RegistrationRefused(f"another model or adapter has the name {min(taken)!r}")
        return model

    def add(self, model: ServedModel) -> None:
        if model not in self._models:
            others = [other for other in self._models if other.name != model.name]
            self._models = [*others, model] if model.source else [model, *others]
            logger.info("serving %r", model.name)

    async def drain(
        self, model: ServedModel, timeout_s: float, before_nodes_leave: Callable[[], Awaitable[None]]
    ) -> None:
        """Refuses new requests, gives the running ones `timeout_s` to finish, and returns once the nodes have left."""
        if all(other is model for other in self):
            raise RequestError(409, "last_model", f"{model.name} is the only model; stop the master instead.", "model")
        self._draining.add(model)
        try:
            await race(model.in_flight.close(), asyncio.sleep(timeout_s))
            model.cluster.fail_all(unavailable(f"{model.name} has been drained."))
            await before_nodes_leave()
            await asyncio.gather(*(_drain_node(model.cluster, node) for node in model.cluster.registry))
        finally:
            self._draining.remove(model)
            self._models.remove(model)
        logger.info("no longer serving %r", model.name)

    def fail_all(self, error: RequestError) -> None:
        for model in self._models:
            model.cluster.fail_all(error)

    async def run_ticks(self, interval_s: float) -> NoReturn:
        ticked_s = 0.0
        while True:
            before = monotonic()
            await asyncio.sleep(interval_s)
            # After a stall of our own, the nodes only seem silent, as their reports lie unread. So skip this tick.
            if monotonic() - before < 2 * interval_s:
                for model in self._models:
                    model.cluster.tick()
                if (ticked_s := ticked_s + interval_s) >= _REJOIN_S:
                    self.started.set()

    def _known(self, source: AddedModel | None) -> ServedModel | None:
        """The model of that name. Once it has no node and no request, a node with other files may replace it."""
        for model in self._models:
            if model.name == (source.name if source else self._own_names[0]):
                in_use = len(model.cluster.registry) or model.in_flight.count or model in self._draining
                return model if in_use or model.source == source else None
        return None

    async def _load_once(self, source: AddedModel | None) -> ServedModel:
        """If the node gives up during a download, its next try finds the outcome here."""
        if source not in self._loading:
            self._loading[source] = asyncio.create_task(asyncio.to_thread(self._load, source))
        await asyncio.wait([loading := self._loading[source]])
        self._loading.pop(source, None)
        try:
            return loading.result()
        except SetupError as error:
            raise RegistrationRefused(f"on its host, {error}".rstrip(".")) from error


async def _drain_node(cluster: AsyncDispatcher, node: NodeRecord) -> None:
    with suppress(RequestError):  # one that is lost has left too
        await cluster.drain(node)
