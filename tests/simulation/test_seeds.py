import os
import subprocess
import sys
from collections import Counter

import pytest

from kv_transfer.send.outgoing_kv import OutgoingKv
from kv_transfer.tiers.rank_tiers import RankKvTiers
from model_engine.cache.prefix_index import PrefixCacheIndex
from pd_master.scheduling.generation import DispatchState
from tests.simulation.world import SeedFailed, simulate


def test_five_hundred_seeds_keep_every_invariant_and_meet_every_kind_of_trouble():
    tally = sum(map(simulate, range(500)), Counter())
    troubles = (
        "FailoverObserved",
        "MigrationObserved",
        "HandoffBreakObserved",
        "preemptions",
        "drains",
        "no_node_available",
        "RoleSwitchObserved",
    )
    troubles += "KvPathDownEvent", "KvPathUpEvent", "pull", "replica", "tokens loaded", "tokens resumed"
    troubles += "answers of new weights", "steps run ahead", "reruns"
    for kind in ("TransferObserved", "LocalPrefillObserved", "cached tokens", "tokens not sent", *troubles):
        assert tally[kind] > 10, tally


@pytest.mark.parametrize(
    ("owner", "method", "bug"),
    [
        (DispatchState, "new_attempt", lambda self: self.attempt),
        (OutgoingKv, "release", lambda self: None),
        (PrefixCacheIndex, "evict", lambda self: self.unused.popitem(last=False)[0]),
        (RankKvTiers, "cancel_save", lambda self, name: None),
        pytest.param(RankKvTiers, "cancel_load", lambda self, number: None, marks=pytest.mark.slow),
    ],
    ids=[
        "attempts do not count up",
        "a sender keeps its pages",
        "an evicted page is still found",
        "a reused page is saved",
        "a load goes on into released pages",
    ],
)
def test_a_planted_bug_is_found_and_its_seed_named(owner, method, bug, monkeypatch):
    monkeypatch.setattr(owner, method, bug)
    with pytest.raises(SeedFailed, match=r"make simulate SEED=\d+"):
        list(map(simulate, range(5000)))


def test_a_seed_replays_alike_in_another_process():
    command = [sys.executable, "-m", "tests.simulation", "0", "30"]
    first, second = (subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": salt}) for salt in "12")
    assert first == second
