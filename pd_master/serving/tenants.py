"""Who a request is from, and the limits on what they may use."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

from pd_master.errors import RequestError

_MINUTE_S = 60


@dataclass(frozen=True)
class TenantPolicy:
    cache: str | None = None  # the name of a prefix cache that it shares with others
    best_priority: int = 0
    max_concurrent_requests: int | None = None
    tokens_per_minute: int | None = None
    admin: bool = False  # whether it sees every request, and may change the cluster


class Tenant:
    """The holder of a named API key. The one without a name is the operator, to whom no policy applies.

    Tokens come from a bucket that holds a minute's worth. How many a request uses is known only afterwards, so it is
    admitted while any are left, and may leave a debt.
    """

    def __init__(self, name: str, policy: TenantPolicy) -> None:
        self.name = name
        self.policy = policy
        self._running = 0
        self._used, self._used_at = 0.0, monotonic()

    def salt(self, own_salt: str) -> str:
        cache = ["key", self.name] if self.policy.cache is None else ["cache", self.policy.cache]
        return json.dumps([*cache, own_salt]) if self.name else own_salt

    def priority(self, asked: int) -> int:
        return max(asked, self.policy.best_priority) if self.name else asked

    @contextmanager
    def admit(self) -> Iterator[None]:
        if self._running >= (limit := self.policy.max_concurrent_requests or math.inf):
            raise RequestError(429, "rate_limit_exceeded", f"This key may have only {limit} requests at a time.")
        self.require_tokens()
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1

    def require_tokens(self) -> None:
        if (limit := self.policy.tokens_per_minute) is not None and self._drain() >= limit:
            raise RequestError(429, "rate_limit_exceeded", f"This key has used its {limit} tokens a minute.")

    def charge(self, tokens: int) -> None:
        self._used = self._drain() + tokens

    def limit_headers(self) -> dict[str, str]:
        """OpenAI's headers. `retry-after` is there only while the tokens are used up."""
        headers = {}
        if (limit := self.policy.max_concurrent_requests) is not None:
            headers = {"limit-requests": str(limit), "remaining-requests": str(max(0, limit - self._running))}
        if (limit := self.policy.tokens_per_minute) is None:
            return {f"x-ratelimit-{name}": value for name, value in headers.items()}
        used, token_s = self._drain(), _MINUTE_S / limit
        headers |= {"limit-tokens": str(limit), "remaining-tokens": str(max(0, int(limit - used)))}
        headers["reset-tokens"] = f"{math.ceil(used * token_s)}s"
        retry = {"retry-after": str(int((used - limit) * token_s) + 1)} if used >= limit else {}
        return {f"x-ratelimit-{name}": value for name, value in headers.items()} | retry

    def _drain(self) -> float:
        now, rate = monotonic(), (self.policy.tokens_per_minute or math.inf) / _MINUTE_S
        self._used, self._used_at = max(0.0, self._used - rate * (now - self._used_at)), now
        return self._used


OPERATOR = Tenant("", TenantPolicy(admin=True))
