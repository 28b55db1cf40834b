"""The state machine of a generation, as one transition table. Both handoff modes follow it."""

from enum import StrEnum, auto

from baton_common.protocol.codec import ProtocolError


class DispatchPhase(StrEnum):
    QUEUED = auto()
    PREFILLING = auto()
    AWAITING_KV = auto()  # the prefiller's token has arrived for every choice, but the KV has not
    AWAITING_TOKEN = auto()  # the decoder has the KV, but the prefiller's token has not arrived
    RUNNING = auto()  # a single node generates all the remaining tokens
    PAUSED = auto()  # the client has fallen too far behind in reading its stream
    ENDED = auto()


class PhaseChangeCause(StrEnum):
    HAND_OFF = auto()
    RUN = auto()
    TOKEN = auto()
    KV_READY = auto()
    REQUEUE = auto()  # a handoff broke, it was preempted, or its node is busy, lost, leaving or too small
    PAUSE = auto()
    RESUME = auto()
    END = auto()


_LEAVE_NODES = {PhaseChangeCause.REQUEUE: DispatchPhase.QUEUED, PhaseChangeCause.END: DispatchPhase.ENDED}
_TRANSITIONS = {
    DispatchPhase.QUEUED: {
        PhaseChangeCause.HAND_OFF: DispatchPhase.PREFILLING,
        PhaseChangeCause.RUN: DispatchPhase.RUNNING,
        PhaseChangeCause.PAUSE: DispatchPhase.PAUSED,
        PhaseChangeCause.END: DispatchPhase.ENDED,
    },
    DispatchPhase.PREFILLING: {
        PhaseChangeCause.TOKEN: DispatchPhase.AWAITING_KV,
        PhaseChangeCause.KV_READY: DispatchPhase.AWAITING_TOKEN,
        **_LEAVE_NODES,
    },
    DispatchPhase.AWAITING_KV: {PhaseChangeCause.KV_READY: DispatchPhase.RUNNING, **_LEAVE_NODES},
    DispatchPhase.AWAITING_TOKEN: {PhaseChangeCause.TOKEN: DispatchPhase.RUNNING, **_LEAVE_NODES},
    DispatchPhase.RUNNING: {PhaseChangeCause.TOKEN: DispatchPhase.RUNNING, **_LEAVE_NODES},
    DispatchPhase.PAUSED: {
        PhaseChangeCause.RESUME: DispatchPhase.QUEUED,
        PhaseChangeCause.END: DispatchPhase.ENDED,
    },
    DispatchPhase.ENDED: {},
}


def next_phase(phase: DispatchPhase, trigger: PhaseChangeCause) -> DispatchPhase:
    if trigger not in _TRANSITIONS[phase]:
        raise ProtocolError(f"{trigger.name} cannot happen in phase {phase.name}")
    return _TRANSITIONS[phase][trigger]
