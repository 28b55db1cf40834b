from dataclasses import replace

import pytest

from baton_common.protocol.messages import SampledToken
from baton_common.protocol.sampling_params import SamplingParams
from pd_master.cluster.registry import RegistrationRefused
from pd_master.scheduling.token_log import TokenLog
from tests.support.master import FINGERPRINT, Master, delivered

NEW = {"fingerprint": replace(FINGERPRINT, weights="new"), "weights_version": 1}


def versions(generation):
    return {node.info.weights_version for node in generation.route.nodes}


def test_other_weights_join_only_under_another_version_and_with_the_masters_tokenizer():
    master = Master()
    master.join("unified")
    with pytest.raises(RegistrationRefused, match="--weights-version"):
        master.join("unified", fingerprint=NEW["fingerprint"])
    with pytest.raises(RegistrationRefused, match="tokenizer"):
        master.join("unified", fingerprint=replace(FINGERPRINT, tokenizer="new"), weights_version=1)
    master.join("unified", **NEW)


def test_both_versions_serve_until_the_old_has_only_its_last_pair_and_no_request_has_nodes_of_both():
    master = Master()
    spare, *_ = (master.join(role) for role in ("decode", "prefill", "decode"))
    master.join("prefill", **NEW), master.join("decode", **NEW)
    assert {frozenset(versions(master.submit())) for _ in range(10)} == {frozenset({0}), frozenset({1})}
    logs = [TokenLog((1, 2, 3), 5, SamplingParams()) for _ in range(10)]
    assert len(set().union(*map(versions, master.dispatcher.submit(logs, 0)))) == 1
    master.dispatcher.leave(spare)
    assert [versions(master.submit()) for _ in range(10)] == [{1}] * 10


def test_a_request_changes_weights_only_before_its_first_token():
    master = Master(failover_timeout=0)
    old = master.join("unified")
    begun, waiting = master.submit(), master.submit()
    master.on_report(old, SampledToken(begun.attempt, 3, 9))
    assert not master.dispatcher.is_needed(old)
    master.join("unified", **NEW)
    assert master.dispatcher.is_needed(old)
    master.dispatcher.leave(old)
    assert (begun.route, versions(waiting)) == (None, {1})
    master.dispatcher.tick(1)
    (error,) = delivered(master.actions())
    assert "the weights that it began on" in error.message
