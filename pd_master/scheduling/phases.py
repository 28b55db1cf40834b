"""The state machine of a generation, as one transition table. Both handoff modes follow it."""

from enum import StrEnum, auto

from baton_common.protocol.codec import ProtocolError


class GenerationPhase(StrEnum):
    QUEUED = auto()
    PREFILLING = auto()
    AWAITING_KV = auto()  # the prefiller's token has arrived for every choice, but the KV has not
    AWAITING_TOKEN = auto()  # the decoder has the KV, but the prefiller's token has not arrived
    RUNNING = auto()  # a single node generates all the remaining tokens
    PAUSED = auto()  # the client has fallen too far behind in reading its stream
    ENDED = auto()


class GenerationPhaseEvent(StrEnum):
    HAND_OFF = auto()
    RUN = auto()
    TOKEN = auto()
    KV_READY = auto()
    REQUEUE = auto()  # a handoff broke, it was preempted, or its node is busy, lost, leaving or too small
    PAUSE = auto()
    RESUME = auto()
    END = auto()


_LEAVE_NODES = {GenerationPhaseEvent.REQUEUE: GenerationPhase.QUEUED, GenerationPhaseEvent.END: GenerationPhase.ENDED}
_TRANSITIONS = {
    GenerationPhase.QUEUED: {
        GenerationPhaseEvent.HAND_OFF: GenerationPhase.PREFILLING,
        GenerationPhaseEvent.RUN: GenerationPhase.RUNNING,
        GenerationPhaseEvent.PAUSE: GenerationPhase.PAUSED,
        GenerationPhaseEvent.END: GenerationPhase.ENDED,
    },
    GenerationPhase.PREFILLING: {
        GenerationPhaseEvent.TOKEN: GenerationPhase.AWAITING_KV,
        GenerationPhaseEvent.KV_READY: GenerationPhase.AWAITING_TOKEN,
        **_LEAVE_NODES,
    },
    GenerationPhase.AWAITING_KV: {GenerationPhaseEvent.KV_READY: GenerationPhase.RUNNING, **_LEAVE_NODES},
    GenerationPhase.AWAITING_TOKEN: {GenerationPhaseEvent.TOKEN: GenerationPhase.RUNNING, **_LEAVE_NODES},
    GenerationPhase.RUNNING: {GenerationPhaseEvent.TOKEN: GenerationPhase.RUNNING, **_LEAVE_NODES},
    GenerationPhase.PAUSED: {
        GenerationPhaseEvent.RESUME: GenerationPhase.QUEUED,
        GenerationPhaseEvent.END: GenerationPhase.ENDED,
    },
    GenerationPhase.ENDED: {},
}


def next_phase(phase: GenerationPhase, trigger: GenerationPhaseEvent) -> GenerationPhase:
    if trigger not in _TRANSITIONS[phase]:
        raise ProtocolError(f"{trigger.name} cannot happen in phase {phase.name}")
    return _TRANSITIONS[phase][trigger]
