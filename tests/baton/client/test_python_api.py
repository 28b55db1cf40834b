import asyncio
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

import baton
from tests.support.deployment import PATIENCE_S, eventually, free_port, has_ended
from tests.support.hub import NAME, Hub
from tests.support.models import SCRIPT, random_prompt

SAME = {"seed": 7, "max_tokens": 24, "ignore_eos": True}  # as the deployment's own client asks
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def llm(pair):
    with baton.LLM(url=f"{pair.url}/v1/") as llm:
        yield llm


def test_a_result_is_the_http_answer_with_its_counts_and_times(llm, pair):
    options = {"top_k": 5, "presence_penalty": 0.5, "logit_bias": {65: 2.0}}
    result, answer = llm.generate("Hello", **SAME, **options), pair.complete("Hello", **options)
    assert (result.text, result.token_ids, result.finish_reason) == (answer.text, answer.token_ids, "length")
    assert (result.prompt_tokens, result.completion_tokens) == (6, 24)
    assert 0 < result.ttft_s < result.latency_s == pytest.approx(24 / result.tokens_per_second)
    assert llm.generate((1, 2), ignore_eos=True).completion_tokens == 256


def test_chat_and_stream_agree_with_the_official_client(llm, pair):
    reply = pair.openai.chat.completions.create(model=pair.model, messages=MESSAGES, seed=7, max_tokens=24)
    stream = llm.stream(MESSAGES, seed=7, max_tokens=24)
    with pytest.raises(baton.BatonError, match="read to its end"):
        _ = stream.result
    assert "".join(stream) == stream.result.text == reply.choices[0].message.content
    assert llm.chat("Hi", seed=7, max_tokens=24).token_ids == stream.result.token_ids


def test_a_schema_is_followed(llm):
    schema = {"type": "array", "items": {"enum": ["yes", "no"]}, "minItems": 3, "maxItems": 3}
    assert len(json.loads(llm.chat("Hi", json_schema=schema, seed=1).text)) == 3


def test_a_batch_keeps_its_order_and_a_bad_prompt_need_not_cost_the_others(llm, pair):
    prompts = [random_prompt(300), [10**6], "Hello", MESSAGES]
    first, error, third, fourth = llm.generate_batch(iter(prompts), return_errors=True, **SAME)
    assert [first.token_ids, third.token_ids] == [pair.complete(prompts[at]).token_ids for at in (0, 2)]
    assert (fourth.text, error.status) == (llm.chat(MESSAGES, **SAME).text, 400)
    stats = llm.get_stats()
    assert (stats.requests, stats.failed_requests, stats.completion_tokens, stats.peak_memory_bytes) == (4, 1, 96, None)
    assert stats.prompt_tokens == 306 + 2 * fourth.prompt_tokens
    assert 0 < stats.mean_ttft_s < stats.mean_latency_s

    with pytest.raises(baton.BatonError, match=r"^Prompt 0: prompt"):
        llm.generate_batch([[10**6], "Hello"], max_tokens=30000, ignore_eos=True)
    pair.wait_until_clean()
    assert llm.generate_batch([]) == []


@pytest.mark.parametrize("close", [True, False])
def test_a_stream_that_is_closed_or_dropped_stops_its_answer(close, llm, pair):
    left = pair.metric("requests_ended_total", outcome="disconnected")
    stream = llm.stream("Hello", max_tokens=30000, ignore_eos=True)
    next(stream)
    if close:
        stream.close()
    else:
        del stream
    pair.wait_until_clean()
    assert pair.metric("requests_ended_total", outcome="disconnected") == left + 1


def test_threads_may_share_it(llm):
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(lambda _: llm.generate("Hello", **SAME).text, range(8)))) == 1


def test_mistakes_are_named(llm, pair):
    with pytest.raises(TypeError, match="no option 'temprature'"):
        llm.generate("Hello", temprature=0)
    with pytest.raises(TypeError, match="generate_batch several"):
        llm.generate(["a", "b"])
    with pytest.raises(TypeError, match="list of prompts"):
        llm.generate_batch("abc")
    with pytest.raises(baton.BatonError, match="temperature") as refusal:
        llm.generate("Hello", temperature=-1)
    assert refusal.value.status == 400
    with pytest.raises(baton.BatonError, match="Cannot reach"):
        baton.LLM(url=f"127.0.0.1:{free_port()}")
    with pytest.raises(baton.BatonError, match="decode is for a cluster that is started here"):
        baton.LLM(url=pair.url, decode=2)
    llm.shutdown()
    with pytest.raises(baton.BatonError, match="shut down"):
        llm.generate("Hello")


def test_a_failure_in_mid_stream_raises(scripted):
    with baton.LLM(url=scripted.url) as llm, pytest.raises(baton.BatonError) as failure:
        llm.generate("~")
    assert failure.value.code == "generation_failed"


@pytest.mark.parametrize(
    ("flags", "complaint"), [({}, "has no config.json"), ({"kv_tokns": 9}, "--kv-tokns"), ({"threads": 0}, "--threads")]
)
def test_a_cluster_that_cannot_start_says_why_and_leaves_nothing(flags, complaint, tmp_path):
    before = psutil.Process().children()
    with pytest.raises(baton.BatonError, match=complaint):
        baton.LLM(tmp_path, **flags)
    assert psutil.Process().children() == before


@pytest.mark.slow
async def test_the_async_api_starts_a_cluster_and_a_batch_outwaits_a_full_queue(scripted_model, monkeypatch):
    monkeypatch.setenv("BATON_TLS_CERT", "of another cluster")
    before = set(psutil.Process().children(recursive=True))
    async with baton.AsyncLLM(scripted_model, unified=1, threads=1, api_key="secret", max_queued_requests=2) as llm:
        processes = set(psutil.Process().children(recursive=True)) - before
        assert len(processes) == 3
        assert "secret" not in str([process.cmdline() for process in processes])
        results = await asyncio.gather(llm.generate("Go!"), llm.chat("Go!"))
        results += await llm.generate_batch(["Go!"] * 6)
        assert {(result.text, result.finish_reason) for result in results} == {(SCRIPT, "stop")}
        assert [text async for text in llm.stream("Go!")] == list(SCRIPT)
        with pytest.raises(baton.BatonError, match="API key"):
            baton.LLM(url=llm.url)  # which also shows that the blocking one works under a running loop
    assert all(map(has_ended, processes))
    stats = await llm.get_stats()
    assert (stats.requests, stats.failed_requests, stats.peak_memory_bytes > 100e6) == (9, 0, True)


@pytest.mark.slow
def test_ctrl_c_during_a_download_ends_a_script_quietly(tiny_model, tmp_path):
    code = f"import signal, baton; signal.signal(2, signal.default_int_handler); baton.LLM({NAME!r})"
    with Hub(tiny_model, tmp_path) as hub:
        hub.stall_on = "model.safetensors"
        with subprocess.Popen(
            [sys.executable, "-c", code], env=os.environ | hub.environment, stderr=subprocess.PIPE
        ) as script:
            eventually(hub.stalling.is_set)
            processes = psutil.Process(script.pid).children()
            script.send_signal(signal.SIGINT)
            assert script.communicate(timeout=PATIENCE_S)[1].count(b"Traceback") == 1
        eventually(lambda: all(map(has_ended, processes)))


SCRIPT_WITHOUT_A_GUARD = """
import signal, sys
import common
import baton

signal.signal(signal.SIGINT, signal.default_int_handler)
llm = baton.LLM(sys.argv[1], prefill=1, decode=1, threads=1)
try:
    print(llm.generate("Go!").text, common.MINE, "torch" in sys.modules, llm.url, sep="\\n", flush=True)
    llm.generate(".", max_tokens=30000)
except KeyboardInterrupt:
    print(llm.generate("Go!").finish_reason, flush=True)
input()
"""


def test_a_script_needs_no_guard_may_have_its_own_common_py_and_takes_its_cluster_along(scripted_model, tmp_path):
    (tmp_path / "common.py").write_text("MINE = 'mine'")
    (tmp_path / "script.py").write_text(SCRIPT_WITHOUT_A_GUARD)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "script.py", scripted_model], cwd=tmp_path, env=variables, **pipes
    ) as script:
        try:
            *said, url = (script.stdout.readline().strip() for _ in range(4))
            assert said == [SCRIPT, "mine", "False"]

            def outcomes():
                requests = httpx.get(f"{url}/cluster/activity", trust_env=False).json()["requests"]
                return [request["outcome"] for request in requests]

            eventually(lambda: outcomes() == ["running", "stop"])
            script.send_signal(signal.SIGINT)
            assert script.stdout.readline() == "stop\n"
            eventually(lambda: outcomes() == ["stop", "disconnected", "stop"])
            processes = psutil.Process(script.pid).children(recursive=True)
        finally:
            script.kill()
    assert len(processes) == 4
    eventually(lambda: all(map(has_ended, processes)))
