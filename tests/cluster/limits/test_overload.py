import json
import socket
from concurrent.futures import as_completed
from contextlib import closing
from http.client import HTTPResponse

import pytest

from pd_master.serving.token_stream import MAX_UNREAD_TOKENS
from tests.support.deployment import eventually, frozen
from tests.support.models import random_prompt
from tests.support.streams import Stream

PROMPT = random_prompt(50)


def test_past_the_queues_bound_comes_429_and_waiting_is_no_failure(deployment, unified):
    deployment.master("--max-queued-requests=16", "--node-timeout=3", "--handoff-timeout=3")
    prefill, _ = deployment.node("prefill"), deployment.node("decode", "--max-num-seqs=2", unhurried=True)
    deployment.wait_for_nodes(2)
    with frozen(prefill.pid):
        replies = [deployment.background.submit(deployment.post, PROMPT, max_tokens=40) for _ in range(24)]
        in_turn = as_completed(replies)
        for refusal in (next(in_turn).result() for _ in range(8)):  # while no other request can end
            assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
    expected = unified.complete(PROMPT, max_tokens=40).token_ids
    assert [reply.result().json()["choices"][0]["token_ids"] for reply in in_turn] == [expected] * 16  # over 6 s
    assert deployment.metric("kv_transfer_failures_total") == 0
    deployment.wait_until_clean()


@pytest.mark.slow
def test_a_client_that_stops_reading_gives_up_its_nodes_and_loses_nothing(pair, unified):
    options = {"n": 16, "logprobs": 20}
    before = pair.metrics()
    with pair.connect(PROMPT, max_tokens=30000, stream=True, **options) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)

        def computed():
            return pair.metric("tokens_computed_total") - before.sum("tokens_computed_total")

        eventually(lambda: computed() > MAX_UNREAD_TOKENS)
        pair.wait_until_clean()
        unread = int(computed())
        assert unread < 5 * MAX_UNREAD_TOKENS  # the sockets' buffers take the rest
        assert pair.complete(PROMPT) == unified.complete(PROMPT)

        token_ids = [[] for _ in range(16)]
        with closing(HTTPResponse(connection)) as reply:
            reply.begin()
            events = (json.loads(line[6:]) for line in reply if line.startswith(b"data: "))
            for _ in range(unread + 100):
                (choice,) = next(events)["choices"]
                token_ids[choice["index"]] += choice["token_ids"]
    expected, _ = unified.choices(PROMPT, max_tokens=max(map(len, token_ids)), n=16)
    assert token_ids == [choice["token_ids"][: len(read)] for choice, read in zip(expected, token_ids, strict=True)]
    pair.wait_until_clean()


@pytest.mark.parametrize("roles", [("prefill", "decode"), ("unified",)], ids="+".join)
@pytest.mark.slow
def test_requests_pass_a_prompt_that_waits_for_the_whole_pool_and_make_way_when_it_fits(deployment, unified, roles):
    deployment.master("--ttft-slo=0.001", "--itl-slo=100", "--node-timeout=60")  # so all are overdue from the start
    for role in roles:
        deployment.node(role, "--kv-tokens=3072", "--chunk-tokens=512", unhurried=True)
    deployment.wait_for_nodes(len(roles))
    large_prompt = random_prompt(3050, seed=1)
    with Stream(deployment, PROMPT) as holder:
        holder.goes_on()
        large = deployment.submit(large_prompt, max_tokens=4)
        eventually(lambda: deployment.metric("queued_requests") == 1)
        assert deployment.complete(PROMPT) == unified.complete(PROMPT)
        assert not large.done()

        with Stream(deployment, random_prompt(50, seed=2)) as passer:
            eventually(lambda: len(passer))
            holder.close()
            assert large.result() == unified.complete(large_prompt, max_tokens=4)
            so_far = len(passer)
            eventually(lambda: len(passer) > so_far + 10 or passer.reader.done())
            assert not passer.reader.done(), "the large prompt waited for its end"
            passer.assert_same_as_on(unified)
    deployment.wait_until_clean()
