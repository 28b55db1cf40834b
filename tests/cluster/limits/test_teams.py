"""Named API keys. One slow node with few sequences serves all the tests, and also shows what a waiting stream gets."""

import json
import re
import time
from contextlib import ExitStack
from itertools import islice

import pytest

from tests.support.deployment import Deployment, eventually, frozen
from tests.support.events import events_of
from tests.support.models import random_prompt

KEYS = """version = 1
[keys]
ada = {key = "sk-ada", admin = true}
bo = {key = "sk-bo"}
cy = {key = "sk-cy", cache = "team"}
di = {key = "sk-di", cache = "team"}
one = {key = "sk-one", max_concurrent_requests = 1}
poor = {key = "sk-poor", tokens_per_minute = 10}
"""
SEQUENCES = 8


@pytest.fixture(scope="module")
def cluster(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teams")
    (folder / "keys.toml").write_text(KEYS.replace("\n", "\r\n"), "utf-8-sig")
    with Deployment(tiny_model, folder, api_key="sk-ada") as deployment:
        flags = "--max-queued-requests=6", "--stream-keep-alive=0.1", "--node-timeout=600"
        deployment.master(f"--api-key-file={folder / 'keys.toml'}", *flags)
        deployment.node("unified", f"--max-num-seqs={SEQUENCES}", unhurried=True)
        deployment.wait_for_nodes(1)
        yield deployment


def key(name):
    return {"Authorization": f"Bearer sk-{name}"}


def complete(cluster, name, prompt="Hi", **fields):
    return cluster.http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1, **fields}, headers=key(name))


def endless(cluster, name, **fields):
    body = {"prompt": "Hi", "max_tokens": 3000, "ignore_eos": True, "stream": True, **fields}
    return cluster.http.stream("POST", "/v1/completions", json=body, headers=key(name))


def test_a_key_has_its_own_prefix_cache_unless_it_shares_one(cluster):
    def is_cached(name, **fields):
        usage = complete(cluster, name, random_prompt(70), **fields).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert list(map(is_cached, ["bo", "bo", "ada", "cy", "di"])) == [False, True, False, False, True]
    assert not is_cached("di", cache_salt="own")


def test_no_key_resumes_or_reads_anothers_stream(cluster):
    for path, body in ("/v1/completions", {"prompt": "Hi"}), ("/v1/responses", {"input": "Hi", "background": True}):
        body |= {"stream": True, "max_tokens" if "prompt" in body else "max_output_tokens": 3}
        first, *_ = events_of(cluster.http, path, body, **key("cy"))
        resumes = [
            cluster.http.post(path, json=body, headers=key(name) | {"Last-Event-ID": first.id})
            for name in ("cy", "di", "ada")
        ]
        assert [reply.status_code for reply in resumes] == [200, 400, 400]
    url = f"/v1/responses/{first.json['response']['id']}"
    for method, tail in ("GET", ""), ("GET", "?stream=true"), ("POST", "/cancel"), ("DELETE", ""):
        assert cluster.http.request(method, url + tail, headers=key("di")).status_code == 404


def test_a_stream_that_was_kept_alive_resumes_with_the_next_number(cluster):
    body = {"input": "Hi", "max_output_tokens": 3, "stream": True}
    with frozen(cluster.nodes()[0]["pid"]):
        seen = list(islice(events := events_of(cluster.http, "/v1/responses", body), 5))
    seen += events
    for at in (3, 4, len(seen) - 2):
        rest = [event.json["sequence_number"] for event in events_of(cluster.http, "/v1/responses", body, seen[at].id)]
        assert rest == list(range(at + 1, at + 1 + len(rest)))


def test_usage_is_counted_and_logged_by_name_and_a_replys_id_finds_its_line(cluster):
    before = cluster.metric("key_tokens_total", key="cy", kind="completion")
    reply = complete(cluster, "cy", max_tokens=3, ignore_eos=True).json()
    (line,) = eventually(lambda: [line for line in cluster.processes[0].log.splitlines() if reply["id"] in line])
    assert 'key="cy"' in line
    assert cluster.metric("key_tokens_total", key="cy", kind="completion") == before + 3
    assert "sk-" not in cluster.processes[0].log + cluster.http.get("/metrics").text


def test_a_key_sees_only_its_own_requests_and_responses_and_cannot_change_the_cluster(cluster):
    stored = cluster.http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 1}, headers=key("bo")).json()
    complete(cluster, "cy")

    def keys_seen_by(name):
        return {each["key"] for each in cluster.http.get("/cluster/activity", headers=key(name)).json()["requests"]}

    assert keys_seen_by("cy") == {"cy"}
    assert keys_seen_by("ada") >= {"bo", "cy"}
    path = f"/v1/responses/{stored['id']}"
    assert cluster.http.delete(path, headers=key("cy")).status_code == 404
    assert [cluster.http.get(path, headers=key(name)).status_code for name in ("cy", "ada", "bo")] == [404, 404, 200]
    drains = [cluster.http.post("/cluster/drain", json={"node": "none"}, headers=key(name)) for name in ("bo", "ada")]
    assert [reply.status_code for reply in drains] == [403, 404]


def test_a_key_past_a_limit_gets_429_and_the_others_do_not(cluster):
    with endless(cluster, "one"):
        refused = complete(cluster, "one")
        assert (refused.status_code, refused.headers["x-ratelimit-remaining-requests"]) == (429, "0")
        assert cluster.http.post("/tokenize", json={"prompt": "Hi"}, headers=key("one")).status_code == 429
    eventually(lambda: complete(cluster, "one").is_success)

    first, refused = complete(cluster, "poor", random_prompt(100)), complete(cluster, "poor")
    assert (first.status_code, first.headers["x-ratelimit-remaining-tokens"]) == (200, "0")
    assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error")
    assert 300 < int(refused.headers["retry-after"]) <= (101 - 10) * 6 + 1
    assert complete(cluster, "bo").is_success


def test_a_key_that_fills_the_cluster_and_its_queue_leaves_room_for_another(cluster):
    with ExitStack() as stack:
        while (reply := stack.enter_context(endless(cluster, "bo", priority=-5))).is_success:
            pass
        assert json.loads(reply.read())["error"]["code"] == "queue_full"
        ended = cluster.metric("key_requests_total", key="bo", outcome="length")
        assert complete(cluster, "cy").is_success
        assert cluster.metric("key_requests_total", key="bo", outcome="length") == ended
    cluster.wait_until_clean()


def test_one_request_that_takes_every_sequence_makes_room_and_goes_on_unchanged(cluster):
    wide = {"n": SEQUENCES, "max_tokens": 60, "ignore_eos": True, "seed": 1}
    alone = [choice["text"] for choice in complete(cluster, "bo", **wide).json()["choices"]]
    texts = [""] * SEQUENCES
    with endless(cluster, "bo", **wide) as reply:
        chunks = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))
        for number, chunk in enumerate(chunks):
            texts[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
            if number == SEQUENCES:
                assert complete(cluster, "cy").is_success
    assert texts == alone


def test_the_file_is_read_again_and_a_broken_one_changes_nothing(cluster):
    path = cluster.folder / "keys.toml"

    def status(name):
        return cluster.http.get("/v1/models", headers={"Authorization": "", "x-api-key": f"sk-{name}"}).status_code

    path.write_text(KEYS.replace("sk-di", "sk-new"))
    eventually(lambda: (status("di"), status("new")) == (401, 200))
    path.write_text(KEYS + "oops")
    eventually(lambda: status("new") == 200 and "stay in force" in cluster.processes[0].log)
    path.write_text(KEYS)
    eventually(lambda: status("di") == 200)
    refusal = cluster.http.post("/v1/messages", headers=key("nobody")).json()
    assert (refusal["type"], refusal["error"]["type"]) == ("error", "authentication_error")


@pytest.mark.parametrize(
    ("path", "body", "idle"),
    [
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 2}, '"text":""'),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}, '"content":""'),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 2}, '"type":"response.in_progress"'),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}, '"type":"ping"'),
    ],
)
def test_a_stream_that_waits_gets_its_dialects_own_events(path, body, idle, cluster):
    with ExitStack() as stack:
        with frozen(cluster.processes[1].pid):
            began_at = time.monotonic()
            reply = stack.enter_context(
                cluster.http.stream("POST", path, json=body | {"stream": True, "ignore_eos": True})
            )
            data = (line for line in reply.iter_lines() if line.startswith("data: "))
            assert [idle in next(data) for _ in range(5)][1:] == [True] * 4
            assert time.monotonic() - began_at > 3 * 0.1, "none comes early, since a benchmark takes it for a token"
        assert re.search('"(length|max_output_tokens|max_tokens)"[,}]', "".join(data))
