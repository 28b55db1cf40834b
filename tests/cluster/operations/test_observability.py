import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.deployment import PATIENCE_S, eventually, run_baton

COUNTERS = ["requests", "kv_transfer_bytes", "failovers", "preemptions", "local_prefills", "tokens_computed"]
COUNTERS += ["tokens_generated", "slo_requests"]
HISTOGRAMS = [
    "time_to_first_token_seconds",
    "time_per_output_token_seconds",
    "request_duration_seconds",
    "queue_time_seconds",
    "prefill_time_seconds",
    "kv_transfer_seconds",
    "request_prompt_tokens",
    "request_completion_tokens",
    "inter_token_latency_seconds",
]


def log_fields(cluster, marker):
    (line,) = eventually(lambda: [line for line in cluster.processes[0].log.splitlines() if marker in line])
    return {name: json.loads(value) for name, value in re.findall(r' (\w+)=("(?:[^"\\]|\\.)*"|\S+)', line)}


@pytest.fixture
def collector():
    """Its URL, and the bodies that it has been sent."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    bodies = []
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies
        server.shutdown()


@pytest.mark.slow
def test_a_requests_stages_are_spans_of_its_callers_trace_and_are_sent_before_the_master_ends(deployment, collector):
    (url, bodies), trace_id, caller_id = collector, "ab" * 16, "cd" * 8
    deployment.serve(f"--otlp-traces-endpoint={url}")
    body, began_ns = {"prompt": "a secret", "max_tokens": 4, "ignore_eos": True}, time.time_ns()
    for header in (f"00-{trace_id}-{caller_id}-01", f"00-{trace_id}-{caller_id}-00", "nonsense"):
        assert deployment.http.post("/v1/completions", json=body, headers={"traceparent": header}).status_code == 200
    nodes = [node["id"] for role in ("prefill", "decode", "decode") for node in deployment.nodes(role)]
    deployment.processes[0].terminate()
    deployment.processes[0].wait(PATIENCE_S)

    assert {(path, b"secret" in sent) for path, sent in bodies} == {("/v1/traces", False)}
    resources = [each for _, sent in bodies for each in ExportTraceServiceRequest.FromString(sent).resource_spans]
    spans = [span for resource in resources for scope in resource.scope_spans for span in scope.spans]
    *stages, whole = [span for span in spans if span.trace_id.hex() == trace_id]
    assert len(spans) == 2 * 5, "one was not sampled, and one began a trace of its own"
    assert (whole.name, whole.parent_span_id.hex()) == ("/v1/completions", caller_id)
    assert {each.key: each.value.int_value for each in whole.attributes}["gen_ai.usage.output_tokens"] == 4
    assert [span.name for span in stages] == ["queue", "prefill", "transfer", "decode"]
    assert [each.value.string_value for span in stages for each in span.attributes if each.key == "baton.node"] == nodes
    assert {span.parent_span_id for span in stages} == {whole.span_id}
    assert all(one.end_time_unix_nano == other.start_time_unix_nano for one, other in pairwise(stages))
    assert began_ns < stages[0].start_time_unix_nano < whole.end_time_unix_nano < time.time_ns()


def test_every_metric_starts_at_zero_and_then_counts_a_request(deployment):
    before = deployment.serve("--ttft-slo=170", "--itl-slo=170").metrics()
    assert {before.sum(f"{name}_total") for name in COUNTERS} == {0}
    assert {before.sum(f"{name}_count") for name in HISTOGRAMS} == {0}

    deployment.complete([1] * 10, max_tokens=5)
    eventually(lambda: deployment.metric("requests_ended_total", outcome="length") == 1)
    after = deployment.metrics()
    assert after.sum("requests_total") == after.sum("slo_requests_total", result="met") == 1
    assert (after.sum("tokens_generated_total"), after.sum("itl_slo_seconds")) == (5, 170)
    assert [after.sum(f"{name}_count") for name in HISTOGRAMS] == [1] * 8 + [4]
    assert (after.sum("request_prompt_tokens_sum"), after.sum("request_completion_tokens_sum")) == (10, 5)
    queue, first, gaps, total = (
        after.sum(f"{name}_seconds_sum")
        for name in ("queue_time", "time_to_first_token", "inter_token_latency", "request_duration")
    )
    assert 0 < queue < first < first + gaps < total

    deployment.wait_until_clean()
    for node in deployment.nodes():
        assert deployment.metric("node_pages", node=node["id"], state="free") == node["pages"]["total"]
        assert deployment.metric("node_running", node=node["id"], role=node["role"]) == 0


@pytest.mark.parametrize("stream", [True, False])
def test_a_request_has_one_log_line_in_which_headers_stay_text_and_the_prompt_is_absent(stream, pair):
    request_id, session_id = f'{stream}" outcome="forged %s', "caf\xe9 \\"
    headers = {"X-Request-Id": request_id, "X-Session-Id": session_id.encode("latin-1")}
    body = {"prompt": "a secret", "max_tokens": 4, "ignore_eos": True, "stream": stream}
    assert pair.http.post("/v1/completions", json=body, headers=headers).headers["x-request-id"] == request_id

    fields = log_fields(pair, json.dumps(request_id))
    assert (fields["request_id"], fields["session_id"], fields["outcome"]) == (request_id, session_id, "length")
    assert fields["nodes"].split(",") == [pair.nodes(role)[0]["id"] for role in ("prefill", "decode")]
    assert (fields["prompt_tokens"], fields["completion_tokens"], fields["cached_share"]) == (9, 4, 0)
    assert {"queue_s", "ttft_s", "transfer_s", "per_token_s", "total_s"} <= fields.keys()
    assert "secret" not in pair.processes[0].log


@pytest.mark.parametrize("headers", [{}, {"X-Request-Id": "x" * 1000}, {"X-Request-Id": b"\xff"}])
def test_an_id_is_made_when_none_can_be_echoed_and_refusals_are_logged_too(headers, pair):
    request_id = pair.http.post("/v1/completions", content=b"secret", headers=headers).headers["x-request-id"]
    assert re.fullmatch("[0-9a-f]{32}", request_id)
    assert log_fields(pair, request_id).items() >= {("outcome", "rejected"), ("error", "invalid_json")}


def test_each_token_names_its_node_and_the_timeline_has_every_stage(pair):
    prefill, decode = (pair.nodes(role)[0]["id"] for role in ("prefill", "decode"))
    reply = pair.post("Hello", max_tokens=3, return_node_ids=True)
    assert reply.json()["choices"][0]["node_ids"] == [prefill, decode, decode]

    def ended():
        requests = pair.http.get("/cluster/activity").json()["requests"]
        return [each for each in requests if (each["id"], each["outcome"]) == (reply.headers["x-request-id"], "length")]

    (request,) = eventually(ended)
    stages = [(span["stage"], span["node"]) for span in request["timeline"]]
    assert stages == [("queue", None), ("prefill", prefill), ("transfer", decode), ("decode", decode)]
    seconds = [span["seconds"] for span in request["timeline"]]
    assert (min(seconds) >= 0, sum(seconds)) == (True, pytest.approx(request["total_s"]))


@pytest.mark.slow
def test_with_json_logs_every_line_of_every_process_is_an_object(deployment):
    launcher = deployment.run(
        "serve", deployment.model, f"--port={deployment.port}", "--unified=1", "--log-format=json"
    )
    eventually(lambda: "Baton is serving" in launcher.log)
    deployment.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1}, headers={"X-Request-Id": 'a"\\n'})
    launcher.terminate()
    launcher.wait(PATIENCE_S)
    entries = [json.loads(line) for line in launcher.log.splitlines()]
    assert {entry["process"] for entry in entries} == {"serve", "master", "unified"}
    (request,) = (entry for entry in entries if entry["logger"] == "baton.requests")
    assert (request["level"], request["request_id"], request["completion_tokens"]) == ("info", 'a"\\n', 1)

    refusal = json.loads(run_baton("config-server", "--host=0.0.0.0", "--log-format=json").stderr)
    assert (refusal["level"], "--cluster-token" in refusal["message"]) == ("error", True)
