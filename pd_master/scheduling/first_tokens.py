"""Holds a handoff's first token until its decoder has the KV, where the client would otherwise see the stream stutter.

A decoder takes a stream in between two steps. So the gap after the prefiller's token is the rest of one step plus the
whole of the next, and if those are long, that gap alone can break a short answer's ITL SLO. The TTFT SLO is far longer,
so the wait is moved there: up to a tenth of it, and only what the request has to spare.
"""

from collections.abc import Callable
from typing import NamedTuple

from baton_common.scheduling.slo import SloLimits
from pd_master.scheduling.actions import DeliverOutput
from pd_master.scheduling.generation import DispatchState
from pd_master.scheduling.phases import DispatchPhase

_LONGEST_SHARE = 0.1  # of the TTFT SLO


class _Hold(NamedTuple):
    due_at: float
    outputs: list[DeliverOutput]


class FirstTokenHolder:
    def __init__(self, limits: SloLimits, act: Callable[[DeliverOutput], None]) -> None:
        self._limits, self._act = limits, act
        self._holds: dict[DispatchState, _Hold] = {}

    def hold_if_useful(self, generation: DispatchState, now: float) -> None:
        """Is called before each token's delivery."""
        if generation.phase is not DispatchPhase.PREFILLING or generation.numerics is not None:
            return
        assert generation.route is not None
        load, limits = generation.route.decoder.load, self._limits
        is_slow = load.backlog_s or (
            load.decode_s and 2 * (load.costs.step_s + load.decode_s) > limits.step_s(load.spread)
        )
        due_at = min(now + _LONGEST_SHARE * limits.ttft_s, generation.queued_at + limits.ttft_s - limits.itl_s)
        if is_slow and due_at > now:
            self._holds[generation] = _Hold(due_at, [])

    def deliver(self, output: DeliverOutput) -> None:
        if hold := self._holds.get(output.generation):
            hold.outputs.append(output)
        else:
            self._act(output)

    def release(self, generation: DispatchState) -> bool:
        """Returns whether anything was held."""
        hold = self._holds.pop(generation, None)
        for output in hold.outputs if hold else ():
            self._act(output)
        return hold is not None

    def release_due(self, now: float) -> None:
        for generation in [generation for generation, hold in self._holds.items() if now >= hold.due_at]:
            self.release(generation)

    def discard(self, generation: DispatchState) -> None:
        self._holds.pop(generation, None)
