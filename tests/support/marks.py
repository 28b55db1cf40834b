import pytest


def slow_except(cases, *quick):
    """Parameters of which CI runs only a few, and `make test-slow` the rest."""
    assert set(quick) <= set(cases)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
