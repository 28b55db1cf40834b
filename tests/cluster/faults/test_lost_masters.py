"""Streams whose master is killed."""

from itertools import islice

import openai
import psutil
import pytest

from baton import LLM
from tests.support.deployment import Deployment, eventually, frozen
from tests.support.events import events_of
from tests.support.launched import LaunchedNodes
from tests.support.models import random_prompt

PROMPT, TOKENS = random_prompt(100), 150
SAMPLING = {"seed": 3, "ignore_eos": True}


@pytest.mark.slow
def test_clients_resume_on_another_master_and_on_a_restarted_one(deployment, unified, tmp_path_factory):
    with Deployment(deployment.model, tmp_path_factory.mktemp("second")) as second:
        first, doomed = deployment, deployment.master()
        second.master()
        node = first.node("unified", f"--master={second.url}", unhurried=True)
        first.wait_for_nodes(1), second.wait_for_nodes(1)
        asked = {"model": first.model, "input": "Hi", "max_output_tokens": TOKENS, "extra_body": SAMPLING}
        body = {"prompt": PROMPT, "max_tokens": TOKENS, "stream": True, "return_token_ids": True, **SAMPLING}

        stopped = first.openai.responses.create(**asked | {"max_output_tokens": 20000}, background=True)
        assert second.openai.responses.retrieve(stopped.id).status == "in_progress"
        with second.openai.responses.retrieve(stopped.id, stream=True) as events:
            assert second.openai.responses.cancel(stopped.id).status == "cancelled"
            assert "response.completed" not in [event.type for event in events]
        first.wait_until_clean()
        assert first.openai.responses.retrieve(stopped.id).status == "cancelled"

        earlier = first.openai.responses.create(**asked | {"max_output_tokens": 2})
        turn = {"input": "More", "previous_response_id": earlier.id, "max_output_tokens": 9, "stream": True}
        turn_events = list(events_of(first.http, "/v1/responses", turn))
        polled = first.openai.responses.create(**asked, background=True)
        followed = first.openai.responses.create(**asked, background=True, stream=True)
        from_python = iter(LLM(url=first.url).stream(PROMPT, max_tokens=TOKENS, **SAMPLING))
        text, events = next(from_python), events_of(first.http, "/v1/completions", body)
        seen, seen_by_sdk = list(islice(events, 20)), list(islice(followed, 10))
        with frozen(node.pid):
            doomed.kill()
            doomed.wait()
        events.close(), followed.close()
        first.master()

        generated = second.metric("tokens_generated_total")
        seen += events_of(second.http, "/v1/completions", body, seen[-1].id)
        expected = unified.complete(PROMPT, max_tokens=TOKENS, seed=3)
        assert [token for event in seen[:-1] for token in event.json["choices"][0]["token_ids"]] == expected.token_ids
        assert second.metric("tokens_generated_total") <= generated + TOKENS - 20

        assert list(events_of(second.http, "/v1/responses", turn, turn_events[5].id)) == turn_events[6:]

        answer, response_id = unified.openai.responses.create(**asked).output_text, seen_by_sdk[0].response.id
        seen_by_sdk += second.openai.responses.retrieve(response_id, stream=True, starting_after=9)
        assert [event.sequence_number for event in seen_by_sdk] == list(range(len(seen_by_sdk)))
        assert "".join(event.delta for event in seen_by_sdk if event.type == "response.output_text.delta") == answer

        assert text + "".join(from_python) == expected.text
        list(first.background.map(first.openai.responses.retrieve, [polled.id] * 4))  # each would take it over
        eventually(lambda: first.openai.responses.retrieve(polled.id).status != "in_progress")
        assert [master.openai.responses.retrieve(polled.id).output_text for master in (first, second)] == [answer] * 2
        assert [master.http.delete(f"/v1/responses/{polled.id}").status_code for master in (second, first)] == [
            409,
            200,
        ]
        first.wait_until_clean()


@pytest.mark.parametrize("crashes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_under_baton_serve_a_client_that_cannot_resume_keeps_its_connection(crashes, deployment, unified, tmp_path):
    deployment.serve("--unified=1", *["--no-stream-ids"] * (crashes > 1), env=LaunchedNodes(tmp_path).environment)
    (node,), launcher = deployment.nodes(), psutil.Process(deployment.processes[0].pid)
    options, descriptors = {"max_tokens": TOKENS, "n": 2}, launcher.num_fds()
    whole, streamed = (
        deployment.background.submit(deployment.choices, PROMPT, each, **options) for each in (False, True)
    )
    for crash in range(crashes):
        eventually(lambda: deployment.metric("tokens_generated_total") > 40 and deployment.nodes()[0]["running"] == 4)
        assert (whole.done(), streamed.done()) == (False, False)
        (master,) = (child for child in launcher.children() if "master" in child.cmdline())
        master.kill()
        master.wait()
        newcomer = deployment.submit(PROMPT, seed=crash)
        assert newcomer.result() == unified.complete(PROMPT, seed=crash)
    assert whole.result()[0] == streamed.result()[0] == unified.choices(PROMPT, **options)[0]
    assert ("id: " in deployment.post(PROMPT, stream=True).text) == (crashes == 1)
    assert [each["id"] for each in deployment.nodes()] == [node["id"]]
    eventually(lambda: launcher.num_fds() == descriptors)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_if_the_node_dies_too_tokens_are_sampled_again_and_never_spliced_unchecked(kernels, deployment):
    flags = f"--kernels={kernels}", "--no-prefix-cache"
    master, node = deployment.master(), deployment.node("unified", *flags, unhurried=True)
    deployment.node("prefill", *flags)  # it keeps the record, and has no tokens
    deployment.wait_for_nodes(2)
    body = {"prompt": ["a", "b"], "n": 2, "max_tokens": 30, "ignore_eos": True, "stream": True}
    whole = list(events_of(deployment.http, "/v1/completions", body))
    asked = {"model": deployment.model, "input": "Hi", "max_output_tokens": 400, "extra_body": {"ignore_eos": True}}
    with deployment.openai.responses.create(**asked, background=True, stream=True) as followed:
        seen = list(islice(followed, 30))
        master.kill(), node.kill()
    master.wait()
    deployment.master(), deployment.node("unified", *flags)
    deployment.wait_for_nodes(2)

    resumed = deployment.openai.responses.retrieve(seen[0].response.id, stream=True, starting_after=29)
    if kernels == "cpu":
        rest = events_of(deployment.http, "/v1/completions", body, whole[50].id)
        assert sorted(event.data for event in rest) == sorted(event.data for event in whole[51:])
        seen += resumed
        deltas = [event.delta for event in seen if event.type == "response.output_text.delta"]
        assert "".join(deltas) == seen[-1].response.output_text
    else:
        with pytest.raises(openai.APIError, match="start anew"):
            list(resumed)
