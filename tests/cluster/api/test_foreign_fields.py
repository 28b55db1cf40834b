"""Other servers' fields are taken, refused or named, and never dropped in silence."""

import json
import re

import pytest

from tests.support.deployment import assert_error

HELLO = [{"role": "user", "content": "Hello"}]
NUMBER = {"enum": [41, 42]}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        *(({name: "x[0-9]{3}"}, "x[0-9]{3}") for name in ("regex", "guided_regex")),
        *(({name: 'root ::= "yes" | "no"'}, "yes|no") for name in ("ebnf", "grammar", "guided_grammar")),
        ({"json_schema": json.dumps(NUMBER)}, "4[12]"),
        ({"json_schema": NUMBER, "guided_json": NUMBER, "grammar": ""}, "4[12]"),
        ({"guided_choice": ["left", "right"], "guided_json": ""}, "left|right"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_each_spelling_of_a_constraint_is_enforced(fields, pattern, pair):
    assert re.fullmatch(pattern, pair.complete("Hi", ignore_eos=False, **fields).text)
    assert re.fullmatch(pattern, pair.choices(HELLO, ignore_eos=False, **fields)[0][0]["message"]["content"])


def test_llama_cpps_names_mean_what_ours_do(pair):
    assert pair.complete("Hi", max_tokens=None, n_predict=5) == pair.complete("Hi", max_tokens=5)
    assert len(pair.complete("Hi", max_tokens=None, n_predict=-1, min_tokens=17, stop=["a", "b"]).token_ids) > 16
    assert len(pair.choices("Hi", n_cmpl=3)[0]) == 3
    penalized = pair.complete("Hi", temperature=0, repetition_penalty=0.3)
    assert penalized != pair.complete("Hi", temperature=0)
    assert penalized == pair.complete("Hi", temperature=0, repeat_penalty=0.3)
    assert penalized == pair.complete("Hi", temperature=0, repeat_penalty=0.3, repetition_penalty=0.3)


def test_an_earlier_answers_reasoning_reaches_the_template_by_either_name(deployment):
    deployment.master("--chat-template={% for m in messages %}{{ m.reasoning_content }},{{ m.reasoning }}{% endfor %}")
    deployment.wait_for_nodes(0)

    def tokenize(**fields):
        return deployment.http.post("/tokenize", json={"messages": [{"role": "assistant", "content": "", **fields}]})

    for name in ("reasoning", "reasoning_content"):
        assert bytes(tokenize(**{name: "So"}).json()["tokens"]) == b"So,So"
    assert_error(tokenize(reasoning="So", reasoning_content="No"), 400, "messages")


@pytest.mark.parametrize(
    ("path", "body", "param", "advice"),
    [
        ("/v1/completions", {"prompt": "Hi", "lora_path": "a"}, "lora_path", ""),
        ("/v1/completions", {"prompt": "Hi", "dry_multiplier": 0.8}, "dry_multiplier", ""),
        ("/v1/completions", {"prompt": "Hi", "n_probs": 3}, "n_probs", "logprobs"),
        ("/v1/completions", {"prompt": "Hi", "n": 1, "n_cmpl": 2}, "n_cmpl", "n"),
        ("/v1/responses", {"input": "Hi", "regex": "a"}, "regex", "structured_outputs"),
        ("/v1/responses", {"input": "Hi", "n_predict": 3}, "n_predict", "max_output_tokens"),
        ("/generate", {"inputs": "Hi", "parameters": {"ebnf": "a"}}, "ebnf", "guided_grammar"),
        ("/v1/chat/completions", {"messages": HELLO, "reasoning": {"effort": "low"}}, "reasoning", "reasoning_effort"),
        ("/v1/chat/completions", {"messages": [{**HELLO[0], "prefix": True}]}, "prefix", "continue_final_message"),
        ("/tokenize", {"messages": HELLO, "enable_thinking": False}, "enable_thinking", "chat_template_kwargs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_that_would_change_the_answer_is_refused_with_our_spelling(path, body, param, advice, pair):
    assert_error(reply := pair.http.post(path, json=body), 400, param)
    error = reply.json()["error"]
    assert (error["code"], error["message"].partition("; use ")[2]) == ("unsupported_parameter", advice)


def test_values_that_change_nothing_pass_and_are_not_named(pair):
    neutral = {"dry_multiplier": 0.0, "lora": [], "top_n_sigma": -1, "repeat_penalty": 1.0, "separate_reasoning": True}
    reply = pair.post("Hi", **neutral, unknown=None)
    assert reply.json()["choices"][0]["token_ids"] == pair.complete("Hi").token_ids
    assert "x-ignored-fields" not in reply.headers


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"model": "another"}], ids=["whole", "streamed", "refused"])
def test_an_unknown_field_is_named_in_the_reply_and_once_in_the_log(options, pair):
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi", "cache_control": {}}], "mood": 1}] * 2
    reply = pair.post(messages, temprature=0, **{"a\r\nb: é": 1}, stream_options={"loud": True}, **options)
    names = "a%0D%0Ab%3A%20%C3%A9, messages[].content[].cache_control, messages[].mood, stream_options.loud, temprature"
    assert reply.headers["x-ignored-fields"] == names
    assert pair.processes[0].log.count(names) == 1


def test_the_list_of_ignored_fields_is_bounded(pair):
    reply = pair.http.post("/tokenize", json={"prompt": "Hi", **{f"{n}{'é' * 500}": 1 for n in range(500)}})
    assert (reply.json()["count"], reply.headers["x-ignored-fields"][-5:]) == (3, ", ...")
    assert len(reply.headers["x-ignored-fields"]) < 1500
