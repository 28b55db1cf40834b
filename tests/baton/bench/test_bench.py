import json
import sys
import threading
from array import array
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from baton import BatonError
from baton.bench.summary import BenchRound, summarize
from baton.bench.target import BenchRequestResult
from baton.bench.workload import PROMPT_FORMS, BenchRequest
from baton.terminal.charts import ChartImage
from baton_common.errors import SetupError
from baton_common.scheduling.slo import SloLimits
from tests.support.deployment import PATIENCE_S, run_baton

HELD = 150  # more than the usual pool of connections


class FlakyChatServer(BaseHTTPRequestHandler):
    """Has only chat, answers nothing until all have asked, and then fails every tenth in some way."""

    def do_GET(self):
        self.reply(200, '{"data": [{"id": "m"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/api/v1/chat/completions" or "ignore_eos" in body:
            return self.reply(404, "<h1>Not found</h1>")
        turn = self.server.all_here.wait(PATIENCE_S) + 1 if body["max_tokens"] == 3 else 1
        parts = [{"delta": {"role": "assistant"}}, *[{"delta": {"content": "a"}}] * 2, {"finish_reason": "stop"}]
        events = [f"data:{json.dumps({'choices': [part]})}\r\n\r\n" for part in parts]
        failures = {0: (500, "[red]\x1b[2J"), 10: (200, "".join(events[:2])), 20: (200, 'data: {"choices": 5}\n\n')}
        return self.reply(*failures.get(turn % 30, (200, ": comment\n\n" + "".join(events))))

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def test_it_sends_on_schedule_to_a_server_that_answers_nothing_and_counts_what_goes_wrong(monkeypatch):
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", HELD)
    with ThreadingHTTPServer(("127.0.0.1", 0), FlakyChatServer) as server:
        server.all_here = threading.Barrier(HELD)
        threading.Thread(target=server.serve_forever).start()
        flags = f"--requests={HELD}", "--rate=300", "--output-tokens=3", '--extra-body={"ignore_eos": null}'
        result = run_baton("bench", f"--url=127.0.0.1:{server.server_port}/api/v1", "--output=-", *flags)
        server.shutdown()
    assert result.returncode == 0, result.stderr
    (summary,) = json.loads(result.stdout)["results"]
    assert (summary["prompts"], summary["failed"], list(summary["errors"].values())) == ("chat words", 15, [5] * 3)
    assert (summary["output_tokens"], summary["short_answers"]) == (2 * 135, 135)
    assert "5 failed: The server answered 500: [red]�[2J" in result.stderr


def test_two_servers_at_two_rates_get_a_table_curves_json_and_a_plot(pair, unified, tmp_path):
    before = pair.metric("tokens_generated_total")
    flags = "--rate=50,20", "--requests=5", "--prompt-tokens=40", "--output-tokens=6", "--rounds=2"
    outputs = f"--output={tmp_path}/out.json", f"--plot={tmp_path}/out.svg"
    result = run_baton("bench", f"--url=pair={pair.url}", f"--url=one={unified.url}", *flags, *outputs, COLUMNS="120")
    assert result.returncode == 0, result.stderr
    document = json.loads((tmp_path / "out.json").read_text())
    points = [(each["name"], each["rate"]) for each in document["results"]]
    assert (document["version"], points) == (1, [("pair", 20), ("one", 20), ("pair", 50), ("one", 50)])
    assert (document["load"]["rate"], document["load"]["output_tokens"]) == ([20, 50], 6)
    counts = {
        (each["requests"], each["failed"], each["prompt_tokens"], each["output_tokens"]) for each in document["results"]
    }
    assert counts == {(10, 0, 400, 60)}
    assert pair.metric("tokens_generated_total") - before == 2 * 60 + 8  # and the 8 tokens of the warm-up request
    assert "40/40" in result.stderr
    for text in ("TTFT, p99", "Goodput", "against the first", "Within SLO, %", "o pair", "x one"):
        assert text in result.stdout
    assert "ITL p90" in (tmp_path / "out.svg").read_text()


def test_the_figures_are_what_the_manual_says():
    def timing(*times_s):
        return BenchRequestResult(
            BenchRequest(0, 10, 21), 0, array("d", times_s), 10, output_tokens=len(times_s), cached_tokens=4
        )

    even, slow_start = timing(*(1 + at / 10 for at in range(21))), timing(3, 3.1)
    stalled = timing(*(1 + at / 10 for at in range(20)), 3.5)  # its longest tenth averages 0.35 s
    failed = BenchRequestResult(BenchRequest(0, 10, 21), error=BatonError("no"))
    target = SimpleNamespace(name="", server=SimpleNamespace(url=""), model="", form=PROMPT_FORMS[0], extra_body={})
    summary = summarize(target, None, [BenchRound([even, slow_start, stalled, failed], 4.0)], SloLimits(2, 0.3))
    assert summary["ttft_s"] == pytest.approx({"p50": 1, "p90": 2.6, "p99": 2.96})
    names = "good_share", "goodput", "requests_per_second", "output_tokens_per_second", "stream_tokens_per_second"
    assert [summary[name] for name in names] == pytest.approx([0.25, 0.25, 0.75, 11, 10])
    assert (summary["errors"], summary["short_answers"], summary["cached_share"]) == ({"no": 1}, 1, 0.4)


def test_a_missing_extra_names_its_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(SetupError, match=r"--plot needs matplotlib; .* `pip install 'baton-serve\[plot\]'`"):
        ChartImage(tmp_path / "out.png")
