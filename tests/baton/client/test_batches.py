"""A batch keeps what is finished, whatever becomes of its process or of its server."""

import asyncio
import json
import signal
import subprocess
from contextlib import contextmanager
from functools import partial

import pytest

import baton
from baton.client.batches import ClientRetrier, run_all
from baton.client.errors import TransientError
from tests.support.deployment import BATON, PATIENCE_S, eventually, run_baton
from tests.support.fake_server import FakeServer, Reply, error, in_capitals, refusal, stream


@contextmanager
def generating(url, prompts, folder, *flags, on_hangup=signal.SIG_DFL):
    def set_signals():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, on_hangup)

    (folder / "prompts").write_text("\n".join(prompts))
    command = [BATON, "generate", f"--url={url}", f"--input={folder}/prompts", *flags]
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, **pipes, text=True, preexec_fn=set_signals) as process:
        try:
            yield process
        finally:
            process.kill()


def texts(output):
    return [record.get("text") for record in map(json.loads, output.splitlines())]


def stalling_server():
    """It never answers a prompt that begins with "slow"."""

    def answer(body):
        if not body["prompt"].startswith("slow"):
            return in_capitals(body)
        server.ending.wait()
        return None

    return (server := FakeServer(answer))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_prints_the_answers_that_waited_behind_a_slow_line(number, tmp_path):
    # 128 lines run at once, so the last slow one is sent only when every short one has ended.
    prompts = ["slow", *(f"p{index}" for index in range(20)), *["slow"] * 127]
    with stalling_server() as server, generating(server.url, prompts, tmp_path) as process:
        eventually(lambda: len(server.asked) == len(prompts))
        process.send_signal(number)
        output, log = process.communicate(timeout=PATIENCE_S)
    assert (process.returncode, texts(output)) == (128 + number, [prompt.upper() for prompt in prompts[1:21]])
    assert log.startswith("baton: Stopped with 20 of 148 lines done.")


def test_the_same_command_resumes_after_a_kill_and_asks_for_nothing_twice(tmp_path):
    prompts, file = ["slow", *(f"p{index}" for index in range(300))], tmp_path / "answers.jsonl"
    with stalling_server() as server:
        with generating(server.url, prompts, tmp_path, f"--output={file}"):
            eventually(lambda: file.exists() and file.read_text().count("\n") == 300)
            eventually(lambda: len(server.asked) == 301)
        server.answer, server.asked = in_capitals, []
        with generating(server.url, prompts, tmp_path, f"--output={file}", "--retry-timeout=inf") as process:
            output, log = process.communicate(timeout=PATIENCE_S)
    assert (process.returncode, output, log) == (0, "", "baton: 300 of 301 lines have their answers already.\n")
    assert [(body["prompt"], body["model"]) for body in server.asked] == [("slow", "m")]
    assert texts(file.read_text()) == [prompt.upper() for prompt in prompts]


@pytest.mark.slow
def test_a_batch_outlasts_its_masters_restart_and_under_nohup_a_hangup(deployment, tmp_path):
    master, file = deployment.master("--shutdown-timeout=0"), tmp_path / "answers.jsonl"
    node = deployment.node("unified")
    deployment.wait_for_nodes(1)
    prompts = [json.dumps({"prompt": f"p{index}", "max_tokens": None, "ignore_eos": True}) for index in range(200)]
    flags = f"--output={file}", "--max-tokens=4", f"--retry-timeout={PATIENCE_S}"
    node.send_signal(signal.SIGSTOP)  # so that the master stops with requests running and others still to come
    with generating(deployment.url, prompts, tmp_path, *flags, on_hangup=signal.SIG_IGN) as process:
        eventually(lambda: deployment.http.get("/cluster/activity").json()["requests"])
        process.send_signal(signal.SIGHUP)
        master.terminate()
        master.wait(PATIENCE_S)
        node.send_signal(signal.SIGCONT)
        deployment.master()
        _, log = process.communicate(timeout=PATIENCE_S)
    assert (process.returncode, "Trying again" in log) == (0, True), log
    assert [json.loads(line)["completion_tokens"] for line in file.read_text().splitlines()] == [4] * 200


@pytest.mark.parametrize("fault", ["shutting down", "frozen", "another model"])
def test_a_server_that_stays_away_stops_the_run_and_is_no_lines_result(fault, tmp_path):
    file, timeout_s = tmp_path / "answers.jsonl", PATIENCE_S if fault == "another model" else 3

    def answer(body):
        if body["prompt"] == "b":
            return in_capitals(body)
        eventually(file.read_text)
        if fault == "frozen":
            server.is_frozen = True
            server.ending.wait()
        return refusal(404, "model_not_found") if fault == "another model" else refusal(503, "shutting_down")

    with (
        FakeServer(answer) as server,
        generating(server.url, "abc", tmp_path, f"--output={file}", f"--retry-timeout={timeout_s}") as process,
    ):
        _, log = process.communicate(timeout=PATIENCE_S)
    assert (process.returncode, texts(file.read_text())) == (1, ["B"])
    assert "Stopped with 1 of 3 lines done. The same command resumes." in log
    assert ("model_not_found" if fault == "another model" else "Gave up after 3 s") in log.splitlines()[-1]


def test_a_url_where_nothing_has_ever_answered_is_not_waited_for():
    with FakeServer() as server:
        pass
    result = run_baton("generate", f"--url={server.url}", "--input=-", stdin="a")
    assert (result.returncode, result.stderr) == (1, f"baton: Cannot reach {server.url}: Connection refused.\n")


def test_the_python_api_retries_what_may_pass_and_nothing_else():
    begun = {"choices": [{"text": "half"}]}
    passing = {
        "full": refusal(429, "queue_full"),
        "stopping": refusal(503, "shutting_down", ("Retry-After", "Wed, 21 Oct 2015 07:28:00 GMT")),
        "proxy": Reply(502, "<html>Bad Gateway</html>"),
        "hung up": None,
        "cut": stream(begun),
        "stopped": stream(begun, error("shutting_down")),
        "another engine": stream(begun, error(503)),
    }
    lasting = {"invalid": refusal(400, "invalid_value"), "poison": stream(begun, error("nodes_lost"))}
    faults = passing | lasting
    with FakeServer(lambda body: faults.pop(body["prompt"], in_capitals(body))) as server:
        llm = baton.LLM(url=server.url)
        *results, invalid, poison = llm.generate_batch([*passing, *lasting], return_errors=True)
    assert [result.text for result in results] == [prompt.upper() for prompt in passing]
    assert (invalid.code, poison.code, llm.get_stats().failed_requests) == ("invalid_value", "nodes_lost", 2)


@pytest.fixture
def pauses(monkeypatch):
    """Each is noted, and takes no time."""
    noted, sleep = [], asyncio.sleep

    async def note(seconds):
        noted.append(seconds)
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", note)
    return noted


async def test_a_pause_is_as_long_as_the_server_asks_and_a_full_queue_is_outwaited(pauses):
    replies = [refusal(503, "shutting_down", ("Retry-After", "30")), *[refusal(429, "queue_full")] * 2]
    replies += [refusal(429, "rate_limit_exceeded")] * 18
    with FakeServer(lambda body: replies.pop(0) if replies else in_capitals(body)) as server:
        (result,) = await baton.AsyncLLM(url=server.url).generate_batch(["a"])
    assert (result.text, [pause for pause in pauses if pause]) == ("A", [30, 2, 4, *[8] * 18])


async def test_once_the_server_is_given_up_the_jobs_that_follow_do_not_wait_for_it_again(pauses):
    async def fail():
        raise TransientError("Gone.")

    outcomes = {}
    await run_all([fail] * 1000, ClientRetrier(10), outcomes.__setitem__)
    assert (len(outcomes), sum(pauses)) == (1000, 128 * 10)


async def test_a_job_is_not_given_up_while_others_are_answered(pauses):
    retrier, failures = ClientRetrier(2), iter(range(10))

    async def unlucky():
        await retrier.run(partial(asyncio.sleep, 0))
        if next(failures, None) is not None:
            raise TransientError("Not now.")
        return "done"

    assert await retrier.run(unlucky) == "done"
