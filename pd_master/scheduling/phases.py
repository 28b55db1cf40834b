"""A token log's way through the cluster, as one table. Both handoff modes follow it."""

from enum import StrEnum, auto

from baton_common.protocol.codec import ProtocolError


class Phase(StrEnum):
    QUEUED = auto()
    PREFILLING = auto()
    AWAITING_KV = auto()  # prefill's token is in, for every choice
    AWAITING_TOKEN = auto()  # decode has the KV
    RUNNING = auto()  # one node writes all the rest
    PAUSED = auto()  # its client does not read
    ENDED = auto()


class PhaseTrigger(StrEnum):
    HAND_OFF = auto()
    RUN = auto()
    TOKEN = auto()
    KV_READY = auto()
    SETBACK = auto()  # a broken handoff, or a node that is busy, lost, leaving or too small
    PAUSE = auto()
    RESUME = auto()
    END = auto()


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
        PhaseTrigger.SETBACK: Phase.QUEUED,
        PhaseTrigger.END: Phase.ENDED,
    },
    Phase.AWAITING_KV: {
        PhaseTrigger.KV_READY: Phase.RUNNING,
        PhaseTrigger.SETBACK: Phase.QUEUED,
        PhaseTrigger.END: Phase.ENDED,
    },
    Phase.AWAITING_TOKEN: {
        PhaseTrigger.TOKEN: Phase.RUNNING,
        PhaseTrigger.SETBACK: Phase.QUEUED,
        PhaseTrigger.END: Phase.ENDED,
    },
    Phase.RUNNING: {
        PhaseTrigger.TOKEN: Phase.RUNNING,
        PhaseTrigger.SETBACK: Phase.QUEUED,
        PhaseTrigger.END: Phase.ENDED,
    },
    Phase.PAUSED: {PhaseTrigger.RESUME: Phase.QUEUED, PhaseTrigger.END: Phase.ENDED},
    Phase.ENDED: {},
}


def next_phase(phase: Phase, trigger: PhaseTrigger) -> Phase:
    if trigger not in _TRANSITIONS[phase]:
        raise ProtocolError(f"{trigger.name} cannot happen in phase {phase.name}")
    return _TRANSITIONS[phase][trigger]
