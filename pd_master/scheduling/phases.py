"""The state machine of a generation, as one transition table. Both handoff modes follow it."""

from enum import StrEnum, auto

from baton_common.protocol.codec import ProtocolError


class Phase(StrEnum):
    QUEUED = auto()
    PREFILLING = auto()
    AWAITING_KV = auto()  # the prefiller's token has arrived for every choice, but the KV has not
    AWAITING_TOKEN = auto()  # the decoder has the KV, but the prefiller's token has not arrived
    RUNNING = auto()  # a single node generates all the remaining tokens
    PAUSED = auto()  # the client has fallen too far behind in reading its stream
    ENDED = auto()


class PhaseTrigger(StrEnum):
    HAND_OFF = auto()
    RUN = auto()
    TOKEN = auto()
    KV_READY = auto()
    REQUEUE = auto()  # a handoff broke, it was preempted, or its node is busy, lost, leaving or too small
    PAUSE = auto()
    RESUME = auto()
    END = auto()


_LEAVE_NODES = {PhaseTrigger.REQUEUE: Phase.QUEUED, PhaseTrigger.END: Phase.ENDED}
_TRANSITIONS = {
    Phase.QUEUED: {
        PhaseTrigger.HAND_OFF: Phase.PREFILLING,
        PhaseTrigger.RUN: Phase.RUNNING,
        PhaseTrigger.PAUSE: Phase.PAUSED,
        PhaseTrigger.END: Phase.ENDED,
    },
    Phase.PREFILLING: {
        PhaseTrigger.TOKEN: Phase.AWAITING_KV,
        PhaseTrigger.KV_READY: Phase.AWAITING_TOKEN,
        **_LEAVE_NODES,
    },
    Phase.AWAITING_KV: {PhaseTrigger.KV_READY: Phase.RUNNING, **_LEAVE_NODES},
    Phase.AWAITING_TOKEN: {PhaseTrigger.TOKEN: Phase.RUNNING, **_LEAVE_NODES},
    Phase.RUNNING: {PhaseTrigger.TOKEN: Phase.RUNNING, **_LEAVE_NODES},
    Phase.PAUSED: {PhaseTrigger.RESUME: Phase.QUEUED, PhaseTrigger.END: Phase.ENDED},
    Phase.ENDED: {},
}


def next_phase(phase: Phase, trigger: PhaseTrigger) -> Phase:
    if trigger not in _TRANSITIONS[phase]:
        raise ProtocolError(f"{trigger.name} cannot happen in phase {phase.name}")
    return _TRANSITIONS[phase][trigger]
