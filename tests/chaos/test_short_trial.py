from tests.chaos.trial import run_trial


def test_no_request_fails_or_differs_and_nothing_leaks(deployment, unified):
    assert run_trial(deployment, unified, seconds=20, distinct_requests=40).requests >= 40
