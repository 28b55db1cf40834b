"""Decides what becomes of a request when a node that it was on is lost. The dispatcher carries the decision out.

Normally the request is requeued, and other nodes continue it from its token log. But the request itself may be what
crashed the node, and retrying it forever would then take down the whole cluster, one node after another. So it fails
once several nodes have been lost under it with no new token in between. Each new token resets that count.
"""

from typing import Literal, NamedTuple

from pd_master.cluster.registry import NodeRecord
from pd_master.scheduling.generation import DispatchState
from pd_master.scheduling.phases import DispatchPhase

_MAX_LOSSES_WITHOUT_TOKEN = 3


class FailoverDecision(NamedTuple):
    outcome: Literal["retry", "retry_after_backoff", "fail"]
    losses_since_token: int
    may_hand_off: bool


def decide_failover(generation: DispatchState, lost: list[NodeRecord], *, started: bool) -> FailoverDecision:
    """`started` says whether a node has begun to compute the current attempt."""
    route, last_node, losses = generation.route, generation.last_token_node, generation.losses_since_token
    assert route is not None
    # A request that still waits in a live prefiller's queue has not reached its decoder, so it cannot have crashed it.
    if started or route.prefiller in lost:
        losses += 1

    # With a handoff, the prefiller makes one token in every attempt. That token would reset the count, so a request
    # that crashes each decoder it reaches would never fail. If the decoder is lost before its own first token, the
    # request is therefore no longer handed off: one node both prefills and decodes it, and the losses add up.
    last_token_from_prefiller = last_node is not None and last_node.role == "prefill"
    decoder_took_over = generation.phase is DispatchPhase.RUNNING and route.decoder.role != "prefill"
    may_hand_off = generation.may_hand_off and not (decoder_took_over and last_token_from_prefiller)

    if losses == _MAX_LOSSES_WITHOUT_TOKEN:
        return FailoverDecision("fail", losses, may_hand_off)
    # When a host dies, its nodes go together, but the master notices them one by one, and immediate retries could all
    # be spent on nodes that are dead already. So the last try waits a whole tick, for the others to be noticed.
    is_last_try = losses == _MAX_LOSSES_WITHOUT_TOKEN - 1
    return FailoverDecision("retry_after_backoff" if is_last_try else "retry", losses, may_hand_off)
