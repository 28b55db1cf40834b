"""Asks the nodes what they hold of a stream that another master began, or this one before its restart."""

import asyncio
from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

from baton_common.protocol.messages import FindStreamCommand, HeldStream, KeepResponseCommand, NodeInfo
from pd_master.cluster.registry import NodeRecord
from pd_master.serving.models import ServedModel, ServedModels
from pd_master.serving.request import HeldOutput

_ANSWER_TIMEOUT_S = 2.0  # only a frozen node takes that long, since the answer does not wait for its step
_COPIES = 3  # of a background response's record


class NodeAnswer(NamedTuple):
    node: NodeInfo
    held: HeldStream


class StreamFinder:
    def __init__(self, models: ServedModels) -> None:
        self._models = models
        self._numbers = count()
        self._awaited: dict[int, asyncio.Future[HeldStream]] = {}

    async def find(self, key: str, *, whole: bool) -> list[NodeAnswer]:
        """After a restart, the node that has the stream may still be on its way back."""
        await self._models.started.wait()
        return await self._ask(self._models.nodes(), key, whole=whole)

    async def ask_keepers(self, key: str) -> list[NodeAnswer]:
        return await self._ask(self._keepers(key), key, whole=False)

    def keep(self, record: KeepResponseCommand, also_on: Sequence[NodeAnswer] = ()) -> None:
        """Sends the record to a few nodes, and to those whose answers show that they have an earlier one."""
        earlier = {answer.node.id for answer in also_on if answer.held.stage is not None}
        others = [(model, node) for model, node in self._models.nodes() if node.id in earlier]
        for model, node in dict.fromkeys(self._keepers(record.key) + others):
            model.cluster.send(node, record)

    def on_answer(self, held: HeldStream) -> None:
        if (answer := self._awaited.get(held.number)) and not answer.done():
            answer.set_result(held)

    def _keepers(self, key: str) -> list[tuple[ServedModel, NodeRecord]]:
        return sorted(self._models.nodes(), key=lambda each: hash((key, each[1].id)))[:_COPIES]

    async def _ask(self, nodes: list[tuple[ServedModel, NodeRecord]], key: str, *, whole: bool) -> list[NodeAnswer]:
        asked = {next(self._numbers): each for each in nodes}
        answers = {number: asyncio.Future[HeldStream]() for number in asked}
        self._awaited |= answers
        try:
            for number, (model, node) in asked.items():
                model.cluster.send(node, FindStreamCommand(number, key, whole))
            if answers:
                await asyncio.wait(answers.values(), timeout=_ANSWER_TIMEOUT_S)
        finally:
            for number in asked:
                del self._awaited[number]
        return [NodeAnswer(asked[number][1].info, each.result()) for number, each in answers.items() if each.done()]


def latest_outputs(answers: Iterable[NodeAnswer], seen_tokens: Sequence[int] = ()) -> dict[int, HeldOutput]:
    """Picks an output for each choice, out of those of all its attempts. `seen_tokens` is how many the client has.

    An attempt may have run on after its master had given it up. Its surplus tokens are the right ones unless the
    engine is inexact, so the attempt that began latest is preferred to the longest, if it has all that the client has.
    If it is not known what the client has, the longest is the safest.
    """
    best: dict[int, tuple[tuple[bool, int, int], HeldOutput]] = {}
    for node, held in answers:
        for index, start, token_ids in held.choices:
            covers = index < len(seen_tokens) and len(token_ids) >= seen_tokens[index]
            rank = covers, start if covers else 0, len(token_ids)
            if token_ids and (index not in best or rank > best[index][0]):
                best[index] = rank, HeldOutput(token_ids, node)
    return {index: output for index, (_, output) in best.items()}
