"""What happened to one request. It feeds the metrics and the log line, and never holds any of the text."""

import secrets
import time
from array import array
from dataclasses import dataclass, field

from baton_common.logs import LogFields
from baton_common.protocol.messages import NodeInfo
from baton_common.scheduling.slo import SloLimits
from pd_master.scheduling.generation import DispatchState


@dataclass(eq=False)
class RequestTrace:
    request_id: str
    session_id: str | None
    route: str
    arrived_at: float
    outcome: str = "disconnected"  # until something else ends it: a finish reason, `rejected` or `error`
    error_code: str | None = None
    tenant: str = ""  # the name of its API key
    traceparent: str = ""  # the header that names the caller's span
    model: str = ""  # its first name, once the request has been read
    generates: bool = True  # the SLOs and the figures of latency leave out requests that embed or rerank
    # The time, and then random digits. A stream that is resumed takes those of its beginning.
    nonce: str = field(default_factory=lambda: f"{int(time.time()):08x}{secrets.token_hex(8)}")
    reply_id: str | None = None
    earlier_cached_tokens: int | None = None  # what a resumed stream found cached at its beginning
    generations: list[DispatchState] = field(default_factory=list)
    prompt_tokens: int | None = None  # known once the request is accepted
    completion_tokens: int = 0
    accepted_tokens: int = 0  # the completion tokens that speculative decoding gave without a step of their own
    first_token_at: float | None = None
    ended_at: float | None = None
    gaps_s: "array[float]" = field(default_factory=lambda: array("d"))  # every inter-token latency (ITL)
    _last_token_at: dict[int, float] = field(default_factory=dict)  # by choice

    def new_reply_id(self, prefix: str) -> str:
        """Returns the id for the client, by which the log line can be found."""
        self.reply_id = prefix + self.nonce
        return self.reply_id

    def add_token(self, choice: int, at: float) -> float | None:
        """Returns the inter-token latency, or None for a choice's first token."""
        before = self._last_token_at.get(choice)
        self._last_token_at[choice] = at
        self.completion_tokens += 1
        if self.first_token_at is None:
            self.first_token_at = at
        if before is None:
            return None
        self.gaps_s.append(at - before)
        return at - before

    @property
    def created_at(self) -> int:
        return int(self.nonce[:8], 16)

    @property
    def nodes(self) -> list[NodeInfo]:
        return list({node.id: node for each in self.generations for node in each.nodes.values()}.values())

    @property
    def cached_tokens(self) -> int:
        return sum(each.cached_tokens for each in self.generations)

    @property
    def usage_cached_tokens(self) -> int:
        """For the reply alone, since the earlier count is the client's word."""
        earlier = self.earlier_cached_tokens
        return self.cached_tokens if earlier is None else min(earlier, self.prompt_tokens or 0)

    @property
    def queue_s(self) -> float | None:
        waits = (each.started_at - each.queued_at for each in self.generations if each.started_at is not None)
        return min(waits, default=None)

    @property
    def prefill_s(self) -> float | None:
        starts = [each.started_at for each in self.generations if each.started_at is not None]
        return self.first_token_at - min(starts) if starts and self.first_token_at is not None else None

    @property
    def transfer_s(self) -> float | None:
        return max((each.transfer_s for each in self.generations if each.transfer_s is not None), default=None)

    @property
    def ttft_s(self) -> float | None:
        return None if self.first_token_at is None else self.first_token_at - self.arrived_at

    @property
    def tpot_s(self) -> float | None:
        return sum(self.gaps_s) / len(self.gaps_s) if self.gaps_s else None

    @property
    def tokens_per_step(self) -> float | None:
        return self.completion_tokens / steps if (steps := self.completion_tokens - self.accepted_tokens) else None

    @property
    def total_s(self) -> float | None:
        return None if self.ended_at is None else self.ended_at - self.arrived_at

    def meets_slo(self, limits: SloLimits) -> bool | None:
        """A server error or a full queue is a miss. Returns None for a bad request, or a disconnect within the SLO."""
        if not self.generates:
            return None
        if self.outcome == "error" or self.error_code == "queue_full":
            return False
        if self.prompt_tokens is None or self.outcome == "rejected" or self.total_s is None:
            return None
        met = limits.met_by(self.total_s if self.ttft_s is None else self.ttft_s, self.gaps_s)
        return None if met and self.outcome == "disconnected" else met

    def fields(self) -> LogFields:
        return LogFields(
            {
                "request_id": self.request_id,
                "session_id": self.session_id,
                "reply_id": self.reply_id,
                "key": self.tenant or None,
                "model": self.model or None,
                "route": self.route,
                "outcome": self.outcome,
                "error": self.error_code,
                "nodes": ",".join(node.id for node in self.nodes) or None,
                "prompt_tokens": self.prompt_tokens,
                "completion_tokens": self.completion_tokens,
                "cached_share": self.cached_tokens / self.prompt_tokens if self.prompt_tokens else None,
                "queue_s": self.queue_s,
                "ttft_s": self.ttft_s,
                "transfer_s": self.transfer_s,
                "per_token_s": self.tpot_s,
                "tokens_per_step": self.tokens_per_step,
                "total_s": self.total_s,
            }
        )
