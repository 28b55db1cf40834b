"""A token log's way through the cluster, as one table. Both handoff modes follow it."""

from enum import StrEnum, auto

from common.wire import ProtocolError


class Phase(StrEnum):
    QUEUED = auto()
    PREFILLING = auto()
    AWAITING_KV = auto()  # prefill's token is in, for every choice
    AWAITING_TOKEN = auto()  # decode has the KV
    RUNNING = auto()  # one node writes all the rest
    PAUSED = auto()  # its client does not read
    ENDED = auto()


class Trigger(StrEnum):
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
        Trigger.HAND_OFF: Phase.PREFILLING,
        Trigger.RUN: Phase.RUNNING,
        Trigger.PAUSE: Phase.PAUSED,
        Trigger.END: Phase.ENDED,
    },
    Phase.PREFILLING: {
        Trigger.TOKEN: Phase.AWAITING_KV,
        Trigger.KV_READY: Phase.AWAITING_TOKEN,
        Trigger.SETBACK: Phase.QUEUED,
        Trigger.END: Phase.ENDED,
    },
    Phase.AWAITING_KV: {Trigger.KV_READY: Phase.RUNNING, Trigger.SETBACK: Phase.QUEUED, Trigger.END: Phase.ENDED},
    Phase.AWAITING_TOKEN: {Trigger.TOKEN: Phase.RUNNING, Trigger.SETBACK: Phase.QUEUED, Trigger.END: Phase.ENDED},
    Phase.RUNNING: {Trigger.TOKEN: Phase.RUNNING, Trigger.SETBACK: Phase.QUEUED, Trigger.END: Phase.ENDED},
    Phase.PAUSED: {Trigger.RESUME: Phase.QUEUED, Trigger.END: Phase.ENDED},
    Phase.ENDED: {},
}


def next_phase(phase: Phase, trigger: Trigger) -> Phase:
    if trigger not in _TRANSITIONS[phase]:
        raise ProtocolError(f"{trigger.name} cannot happen in phase {phase.name}")
    return _TRANSITIONS[phase][trigger]
