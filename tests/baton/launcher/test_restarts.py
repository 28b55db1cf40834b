from baton.launcher.children import ChildSpec
from baton.launcher.supervision.restart_backoff import RestartBackoff

CHILD = ChildSpec("decode", [], {})


def delays(lifetimes_s, failed=True):
    restarts, now = RestartBackoff(), 0
    for lifetime_s in lifetimes_s:
        now += lifetime_s
        yield (delay_s := restarts.schedule(CHILD, now, failed=failed))
        assert restarts.take_due(now + delay_s - 0.01) == []
        now += delay_s
        assert (restarts.take_due(now), restarts.take_due(now)) == ([CHILD], [])


def test_a_child_that_keeps_dying_waits_longer_up_to_a_limit_until_it_has_lived_a_while():
    assert list(delays([1] * 8 + [100, 1])) == [0.5, 1, 2, 4, 8, 16, 30, 30, 0.5, 1]


def test_a_drain_is_no_failure():
    assert list(delays([1] * 3, failed=False)) == [0.5] * 3
