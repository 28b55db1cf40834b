"""What every engine must do behind Baton. A test file subclasses `Suite`, and says how its engine is run."""

import json
import os
import re
import signal
from contextlib import closing, contextmanager
from typing import ClassVar

import httpx
import jsonschema
import psutil
import pytest
import torch

from tests.support.deployment import Deployment, assert_error, eventually, has_ended
from tests.support.gguf_files import load_random_model
from tests.support.models import BOS, CONTEXT, EOS, VOCAB_SIZE, random_prompt

TOLERANCE = 0.1  # of a logprob, against `transformers`
ENDLESS = 30_000
PROMPT = [BOS, *random_prompt(40)]
LETTERS = {str(token_id): -100 for token_id in range(VOCAB_SIZE) if not ord("A") <= token_id <= ord("Z")}
GREEDY = {"temperature": 0}


def engine_of(node):
    """The process of the node's external engine."""
    (engine,) = (child for child in psutil.Process(node["pid"]).children() if "--port" in child.cmdline())
    return engine


def address_of(engine):
    words = engine.cmdline()
    return f"http://127.0.0.1:{words[words.index('--port') + 1]}"


class Endless:
    def __init__(self, chunks):
        self._chunks = chunks
        self.text, self.token_ids, self.node_ids = "", [], []

    def read_until(self, condition):
        while not condition():
            (choice,) = next(self._chunks)["choices"]
            self.text += choice["text"]
            self.token_ids += choice["token_ids"]
            self.node_ids += choice["node_ids"]

    def read_beyond(self, node_id, count=20):
        """Until other nodes have generated `count` tokens."""
        self.read_until(lambda: len(self.node_ids) >= count and node_id not in self.node_ids[-count:])


@contextmanager
def endless(deployment, **options):
    with closing(deployment.chunks(PROMPT, max_tokens=ENDLESS, return_node_ids=True, **options)) as chunks:
        stream = Endless(chunks)
        stream.read_until(lambda: len(stream.token_ids) >= 5)
        yield stream


class Suite:
    backend: str
    has_prompt_logprobs = True
    option: ClassVar[dict]  # a field of the engine's own, which keeps it from repeating one letter
    wrong_option: ClassVar[dict]

    @staticmethod
    def launch(model, folder):
        """The MODEL, and the last of Baton's flags."""
        raise NotImplementedError

    def work(self, engine):
        """What the engine itself says: how many requests it runs, and a count that grows with the tokens it decodes."""
        raise NotImplementedError

    @pytest.fixture(scope="class")
    @classmethod
    def weights(cls, tmp_path_factory, cache_dir):
        folder = tmp_path_factory.mktemp("weights")
        return load_random_model(folder, hidden_size=128, head_dim=32), folder

    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, weights, tmp_path_factory):
        model, flags = cls.launch(*weights)
        names = ",".join([*cls.option, *cls.wrong_option, "seed", "sampling_seed"])
        own = f"--backend={cls.backend}", f"--max-model-len={CONTEXT}", f"--allowed-backend-options={names}"
        with Deployment(model, tmp_path_factory.mktemp("backend")) as deployment:
            yield deployment.serve(*own, *flags)

    @pytest.fixture(scope="class")
    @classmethod
    def oracle(cls, weights, cluster):
        """Maps token ids to the reference logprobs of the token after each of them."""
        return torch.no_grad()(lambda token_ids: weights[0](torch.tensor([token_ids])).logits[0].log_softmax(-1))

    @pytest.fixture(scope="class")
    @classmethod
    def assert_greedy(cls, oracle):
        def check(answer, adjust=lambda logprobs, before: None):
            for index, logprobs in enumerate(oracle(PROMPT + answer)[len(PROMPT) - 1 : -1]):
                adjust(logprobs, answer[:index])
                assert logprobs[answer[index]] > logprobs.max() - TOLERANCE, f"token {index} of {answer}"

        return check

    def test_chat_is_the_same_whole_and_streamed(self, cluster):
        request = {"model": cluster.model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 12}
        request |= {"logit_bias": LETTERS, **GREEDY}
        whole = cluster.openai.chat.completions.create(**request)
        chunks = list(cluster.openai.chat.completions.create(**request, stream=True))
        assert re.fullmatch("[A-Z]{12}", whole.choices[0].message.content)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (1 + len("<user>Hello"), 12)
        assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "length"

    def test_every_token_arrives_even_if_it_splits_a_character(self, cluster, assert_greedy):
        answer = cluster.complete(PROMPT, stream=True, max_tokens=120, **GREEDY)
        assert len(answer.token_ids) == answer.usage["completion_tokens"] == 120
        assert any(0xC0 <= token_id < 0xF8 for token_id in answer.token_ids)
        assert_greedy(answer.token_ids)

    def test_an_emoji_is_generated_byte_by_byte(self, cluster):
        answer = cluster.complete(PROMPT, stream=True, ignore_eos=False, structured_outputs={"choice": ["😀中"]})
        assert (answer.text, answer.token_ids[:-1]) == ("😀中", [*"😀中".encode()])

    @pytest.mark.parametrize("stream", [False, True])
    def test_stops_end_the_answer(self, cluster, stream):
        options = {"logit_bias": LETTERS, **GREEDY}
        text = cluster.complete(PROMPT, **options).text
        stopped = cluster.complete(PROMPT, stream, stop=text[9:12], **options)
        assert (stopped.text, stopped.finish_reason) == (text[: text.index(text[9:12])], "stop")
        stopped = cluster.complete(PROMPT, stream, stop_token_ids=[ord(text[5])], **options)
        assert (stopped.text, stopped.finish_reason) == (text[: text.index(text[5])], "stop")
        cluster.wait_until_clean()

    def test_eos_ends_the_answer_unless_it_is_ignored_or_early(self, cluster):
        options = {"logit_bias": {str(EOS): 100}, "max_tokens": 6, **GREEDY}
        assert cluster.complete(PROMPT, ignore_eos=False, **options).token_ids == [EOS]
        assert cluster.complete(PROMPT, **options).token_ids == [EOS] * 6
        assert cluster.complete(PROMPT, ignore_eos=False, min_tokens=3, **options).token_ids.index(EOS) == 3

    def test_an_answer_follows_its_schema(self, cluster):
        properties = {"name": {"type": "string", "maxLength": 8}, "size": {"enum": [1, 22]}, "ok": {"type": "boolean"}}
        schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        form = {"type": "json_schema", "json_schema": {"name": "thing", "schema": schema}}
        messages = [{"role": "user", "content": "Describe it"}]
        choices, _ = cluster.choices(messages, n=2, max_tokens=1000, ignore_eos=False, response_format=form)
        assert [choice["finish_reason"] for choice in choices] == ["stop", "stop"]
        for choice in choices:
            jsonschema.validate(json.loads(choice["message"]["content"]), schema)

    def test_a_grammar_gets_the_best_of_the_tokens_that_it_allows(self, cluster, assert_greedy):
        def mask(logprobs, before):
            logprobs[: ord("0")] = logprobs[ord("Z") + 1 :] = -torch.inf

        assert_greedy(cluster.complete(PROMPT, structured_outputs={"regex": "[0-Z]{50}"}, **GREEDY).token_ids, mask)

    def test_a_frequency_penalty_counts_the_answer_alone(self, cluster, assert_greedy):
        def penalize(logprobs, before):
            logprobs -= 1.5 * torch.tensor(before, dtype=torch.long).bincount(minlength=VOCAB_SIZE)
            logprobs[: ord("A")] = logprobs[ord("Z") + 1 :] = -torch.inf

        for letters in (
            {"logit_bias": LETTERS},
            {"structured_outputs": {"regex": "[A-Z]{99}"}},
        ):  # one request, or many
            assert_greedy(
                cluster.complete(PROMPT, max_tokens=40, frequency_penalty=1.5, **letters, **GREEDY).token_ids, penalize
            )

    def test_a_seed_repeats_its_answers_and_choices_differ(self, cluster):
        first, again, other = (cluster.complete(PROMPT, seed=seed).token_ids for seed in (1, 1, 2**63 + 1))
        assert first == again != other
        assert len({tuple(choice["token_ids"]) for choice in cluster.choices(PROMPT, n=3)[0]}) == 3

    def test_logprobs_are_the_models_own(self, cluster, oracle):
        (choice,), _ = cluster.choices(PROMPT, logprobs=2, temperature=2, max_tokens=30)
        expected = oracle(PROMPT + choice["token_ids"])[len(PROMPT) - 1 : -1]
        sampled = expected[range(30), choice["token_ids"]].tolist()
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(sampled, abs=TOLERANCE)
        best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"]]
        assert best == pytest.approx(expected.max(-1).values.tolist(), abs=TOLERANCE)

    @pytest.mark.parametrize("max_tokens", [0, 2])
    def test_prompt_logprobs_are_returned_or_refused(self, cluster, oracle, max_tokens):
        reply = cluster.post(PROMPT, echo=True, logprobs=1, max_tokens=max_tokens)
        if not self.has_prompt_logprobs:
            return assert_error(reply, 400, "echo")
        first, *logprobs = reply.json()["choices"][0]["logprobs"]["token_logprobs"]
        expected = oracle(PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]].tolist()
        assert (first, len(logprobs)) == (None, len(expected) + max_tokens)
        assert logprobs[: len(expected)] == pytest.approx(expected, abs=TOLERANCE)
        return None

    def test_backend_options_reach_the_engine_if_they_are_allowed(self, cluster):
        options = {"logit_bias": {str(ord("a")): 20}, **GREEDY}
        assert cluster.complete(PROMPT, **options).text == "a" * 24
        assert cluster.complete(PROMPT, backend_options=self.option, **options).text != "a" * 24
        assert_error(cluster.post(PROMPT, backend_options={"other": 1}, stream=True), 400, "backend_options")
        assert_error(cluster.post(PROMPT, backend_options=self.wrong_option), 400, None)
        assert_error(cluster.post(PROMPT, backend_options={"seed": 1, "sampling_seed": 1}), 400, None)

    def test_the_whole_context_can_be_used(self, cluster):
        limit = cluster.nodes()[0]["max_tokens"]
        assert_error(cluster.post(PROMPT[:1] * limit), 400, "prompt")
        assert cluster.post(
            PROMPT, max_tokens=limit - len(PROMPT), ignore_eos=False, logit_bias={str(EOS): 100}
        ).is_success

    def test_the_cluster_names_the_engine_and_keeps_strangers_from_it(self, cluster):
        (node,) = cluster.nodes()
        assert cluster.http.get("/cluster").json()["backend"] == node["backend"] == self.backend
        assert (node["role"], node["kv_address"]) == ("unified", None)
        assert node["backend_version"]
        assert node["peak_memory_bytes"] > 1e6
        assert (
            httpx.post(
                f"{address_of(engine_of(node))}/v1/completions", json={"prompt": "a"}, trust_env=False
            ).status_code
            == 401
        )
        refusal = cluster.command("role", node["id"], "prefill")
        assert refusal.returncode == 1
        assert "moves no KV" in refusal.stderr

    def test_a_disconnect_stops_the_engine(self, cluster):
        engine = engine_of(cluster.nodes()[0])
        eventually(lambda: self.work(engine)[0] == 0)
        before = self.work(engine)[1]
        with endless(cluster, logit_bias=LETTERS):
            eventually(lambda: self.work(engine)[0] == 1)
        eventually(lambda: self.work(engine)[0] == 0)
        assert self.work(engine)[1] - before < ENDLESS / 2
        cluster.wait_until_clean()

    @pytest.mark.parametrize("victim", ["engine", "node"])
    def test_streams_survive_a_sigkill(self, cluster, assert_greedy, victim):
        (node,) = cluster.nodes()
        processes = psutil.Process(node["pid"]).children(recursive=True)
        schema = {"type": "array", "items": {"enum": ["yes", "no"]}, "minItems": ENDLESS}
        failovers = cluster.metric("failovers_total")
        with endless(cluster, **GREEDY) as plain, endless(cluster, structured_outputs={"json": schema}) as formed:
            os.kill(engine_of(node).pid if victim == "engine" else node["pid"], signal.SIGKILL)
            plain.read_beyond(node["id"])
            formed.read_beyond(node["id"], 100)
        assert_greedy(plain.token_ids)
        assert re.fullmatch(r'\[("(yes|no)",)+("[a-z]*"?)?', "".join(formed.text.split()))
        assert cluster.metric("failovers_total") == failovers + 2
        eventually(lambda: all(map(has_ended, processes)))
        cluster.wait_until_clean()
