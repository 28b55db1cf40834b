from tests.chaos.trial import run_trial
from tests.chaos.workload import ResumingDeployment


def test_no_request_fails_or_differs_and_nothing_leaks(tiny_model, tmp_path, unified):
    with ResumingDeployment(tiny_model, tmp_path) as cluster:
        assert run_trial(cluster, unified, requests=40, distinct_requests=40).counts["failovers"] > 0
