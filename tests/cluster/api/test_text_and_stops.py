"""The scripted model's known output, across a handoff."""

import asyncio
import json
import re

import openai
import pytest

from tests.support.deployment import Deployment
from tests.support.models import EOS, SCRIPT

SAID = list(SCRIPT.encode())
both_modes = pytest.mark.parametrize("stream", [True, False])


@pytest.fixture(scope="module", params=["decode-first", "prefill-first"])
def cluster(request, scripted_model, tmp_path_factory):
    with Deployment(scripted_model, tmp_path_factory.mktemp("scripted")) as deployment:
        yield deployment.serve(f"--handoff={request.param}")
        deployment.wait_until_clean()


def say(cluster, prompt="Go!", **options):
    return cluster.complete(prompt, **{"ignore_eos": False, "max_tokens": 50, **options})


def test_an_emoji_that_spans_the_handoff_arrives_whole(cluster):
    before = cluster.metric("kv_transfers_total")
    deltas = [choice["text"] for chunk in cluster.chunks("Go!", ignore_eos=False) for choice in chunk["choices"]]
    assert deltas[:7] == ["", "", "", "😀", "", "", "中"]
    assert "".join(deltas) == say(cluster).text == SCRIPT
    assert cluster.metric("kv_transfers_total") == before + 2


@both_modes
def test_a_character_that_max_tokens_cuts_is_left_out(cluster, stream):
    texts = [say(cluster, max_tokens=count, stream=stream).text for count in range(1, 9)]
    assert texts == ["", "", "", "😀", "😀", "😀", "😀中", "😀中 "]


@both_modes
def test_every_slice_of_the_output_works_as_a_stop_string(cluster, stream):
    for start in range(len(SCRIPT)):
        for stop in range(start + 1, min(start + 8, len(SCRIPT)) + 1):
            answer = say(cluster, stop=SCRIPT[start:stop], stream=stream)
            assert (answer.text, answer.finish_reason) == (SCRIPT[:start], "stop")
            assert answer.usage["completion_tokens"] == len(SCRIPT[:stop].encode())


@both_modes
def test_the_start_of_a_stop_string_is_flushed_at_the_end(cluster, stream):
    assert say(cluster, stop=["foxes"], stream=stream).text == SCRIPT
    cut = say(cluster, stop=["quiet"], max_tokens=11, stream=stream)
    assert (cut.text, cut.finish_reason) == ("😀中 qui", "length")


@both_modes
@pytest.mark.parametrize(
    ("options", "text", "token_ids", "reason"),
    [
        ({"prompt": "q", "max_tokens": 1}, "u", list(b"u"), "length"),
        ({"prompt": "Well?"}, "", [EOS], "stop"),
        ({"prompt": "q", "stop_token_ids": [ord("u")]}, "", list(b"u"), "stop"),
        ({"prompt": "q", "stop": "u"}, "", list(b"u"), "stop"),
        ({"prompt": "q", "stop": "ui"}, "", list(b"ui"), "stop"),
        ({"prompt": "Well?", "ignore_eos": True, "max_tokens": 3}, "..", [EOS, *b".."], "length"),
    ],
    ids=["length", "eos", "stop id", "stop string", "stop string over two tokens", "ignore_eos"],
)
def test_the_first_token_can_end_the_answer(options, text, token_ids, reason, stream, cluster, scripted):
    answer = say(cluster, **options, stream=stream)
    assert (answer.text, answer.token_ids, answer.finish_reason) == (text, token_ids, reason)
    assert answer == say(scripted, **options, stream=stream)
    cluster.wait_until_clean()


@both_modes
def test_min_tokens_holds_back_stop_strings(stream, cluster):
    assert say(cluster, "q", stop="ui", min_tokens=2, stream=stream).text == "uick-fox"
    assert say(cluster, "q", stop="ck", min_tokens=2, stream=stream).text == "ui"


def test_min_tokens_holds_back_eos_on_both_nodes_and_prefill_computes_only_the_prompt(pair, unified):
    options = {"prompt": [1, 2], "logit_bias": {EOS: 100}, "min_tokens": 5, "max_completion_tokens": 20}
    pair.wait_until_clean()
    before = pair.metric("tokens_computed_total", role="prefill")
    answer = say(pair, **options)
    assert (answer, len(answer.token_ids), answer.token_ids[-1]) == (say(unified, **options), 6, EOS)
    assert pair.metric("tokens_computed_total", role="prefill") == before + 2


def test_special_tokens_are_shown_on_request(cluster):
    assert say(cluster, "Well?", ignore_eos=True, max_tokens=2, skip_special_tokens=False).text == "</s>."


@both_modes
@pytest.mark.parametrize("skip", [True, False])
def test_a_stop_string_may_hold_a_special_token_whether_or_not_those_are_shown(skip, stream, cluster):
    def until(*stop):
        options = {"ignore_eos": True, "max_tokens": 6, "skip_special_tokens": skip, "stream": stream}
        answer = say(cluster, "f", stop=list(stop), **options)
        return answer.text, answer.finish_reason, len(answer.token_ids)

    assert until("</s>") == ("ox", "stop", 3)
    assert until("<s>", "x</s>.") == ("o", "stop", 4)
    assert until("</s>!") == ("ox..." if skip else "ox</s>...", "length", 6)
    assert until("s") == (("ox...", "length", 6) if skip else ("ox</", "stop", 3))


def test_an_answer_of_one_token_costs_decode_nothing(cluster):
    cluster.wait_until_clean()
    before = cluster.metrics()
    say(cluster, "Well?")
    say(cluster, max_tokens=1)
    cluster.wait_until_clean()
    assert cluster.metric("kv_transfer_bytes_total") == before.sum("kv_transfer_bytes_total")
    assert cluster.metric("tokens_computed_total", role="decode") == before.sum("tokens_computed_total", role="decode")


@pytest.mark.parametrize("include_usage", [True, False])
@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_a_stream_ends_with_one_finish_reason_then_usage_if_asked_for_then_done(route, include_usage, cluster):
    body = {"prompt": "<user>Go!", "messages": [{"role": "user", "content": "Go!"}], "max_tokens": 50, "stream": True}
    reply = cluster.http.post(f"/v1/{route}", json=body | {"stream_options": {"include_usage": include_usage}})
    assert reply.headers["content-type"].startswith("text/event-stream")
    *events, done, nothing = re.sub(r"(?m)^id: \S+\n", "", reply.text).split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert len({(chunk["id"], chunk["object"], chunk["created"]) for chunk in chunks}) == 1

    if include_usage:
        last = chunks.pop()
        assert last["choices"] == []
        counts = [last["usage"][f"{part}_tokens"] for part in ("prompt", "completion", "total")]
        assert counts == [10, len(SAID) + 1, len(SAID) + 11]  # one BOS on either route, and the EOS counts
    if route == "chat/completions":
        assert chunks.pop(0)["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * len(SAID) + ["stop"]
    assert not any(chunk.get("usage") for chunk in chunks)


def test_the_official_client_gets_the_same_chat_answer_whole_and_streamed(cluster):
    request = {"model": cluster.model, "messages": [{"role": "user", "content": "Go!"}]}
    whole = cluster.openai.chat.completions.create(**request, extra_body={"return_token_ids": True}).choices[0]
    with cluster.openai.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", SCRIPT, "stop")
    assert whole.token_ids == [*SAID, EOS]


async def test_the_asynchronous_client_reads_many_streams_at_once(cluster):
    async with openai.AsyncOpenAI(base_url=f"{cluster.url}/v1", api_key="none") as client:

        async def read():
            stream = await client.completions.create(model=cluster.model, prompt="Go!", max_tokens=50, stream=True)
            return "".join([chunk.choices[0].text async for chunk in stream])

        assert await asyncio.gather(*(read() for _ in range(200))) == [SCRIPT] * 200


def test_a_failure_after_the_headers_makes_the_official_client_raise_and_harms_nobody_else(cluster):
    neighbour = cluster.submit("Go!", max_tokens=2000, stream=True)
    stream = cluster.openai.completions.create(model=cluster.model, prompt="~", stream=True)
    with pytest.raises(openai.APIError, match="not finite"):
        list(stream)
    with pytest.raises(openai.InternalServerError, match="not finite"):
        cluster.openai.completions.create(model=cluster.model, prompt="~")
    assert neighbour.result().text == SCRIPT + "." * (2000 - len(SAID) - 1)
