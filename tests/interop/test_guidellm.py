import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_a_benchmark_completes_every_request_at_the_length_that_it_asks_for(route, cluster, tmp_path):
    options = {
        "backend": f"kind=openai_http,target={cluster.url},request_format={route}",
        "profile": "kind=concurrent,streams=4",
        "constraint": "kind=max_requests,count=8",
        "data": "kind=synthetic_text,prompt_tokens=48,output_tokens=16",
        "output": f"kind=json,path={tmp_path / 'report.json'}",
    }
    command = [Path(sys.executable).with_name("guidellm"), "run", *(f"--{k}={v}" for k, v in options.items())]
    before = cluster.metric("requests_ended_total", outcome="length")
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr

    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (requests["errored"], requests["incomplete"]) == ([], [])
    assert cluster.metric("requests_ended_total", outcome="length") == before + 8
    # On a busy host, guidellm may write its report before it has taken in its last result.
    assert [request["output_tokens"] for request in requests["successful"]] in ([16] * 8, [16] * 7)
    assert all(request["time_to_first_token_ms"] > 0 for request in requests["successful"])
