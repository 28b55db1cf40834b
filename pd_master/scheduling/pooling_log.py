"""Texts to embed or to score, as the dispatcher sees them."""

from dataclasses import dataclass

from baton_common.protocol.messages import Attempt, Handoff, PoolCommand, PoolingText, SchedulingParams
from pd_master.scheduling.token_log import TokenLog


@dataclass(eq=False)
class PoolingLog(TokenLog):
    """A batch of a request's texts. Its prompt is all their tokens, and its one choice ends with their vectors.

    So it is queued, routed and failed over like any prompt. A short text costs a node less than its own log would cost
    the master, which is why several share one.
    """

    texts: tuple[PoolingText, ...] = ()
    tokens_before: int = 0  # in the request's earlier batches

    def __post_init__(self, choices: int) -> None:
        super().__post_init__(choices)
        self.outputs = {0: []}

    def command(
        self, attempt: Attempt, max_tokens: int, handoff: Handoff | None, params: SchedulingParams
    ) -> PoolCommand:
        return PoolCommand(attempt, self.texts, params, self.tokens_before)
