import subprocess
from contextlib import ExitStack, contextmanager
from typing import ClassVar

import httpx
import numpy as np
import pytest

import baton
from tests.support.backend_suite import GREEDY, LETTERS, PROMPT, Suite, address_of, endless, engine_of
from tests.support.deployment import Deployment, eventually, free_port, frozen, has_ended, run_baton
from tests.support.gguf_files import load_random_model, save_gguf
from tests.support.hub import NAME, Hub
from tests.support.models import CONTEXT, random_prompt
from tests.support.programs import program

LONG = f"--max-model-len={CONTEXT}"


class TestLlamaCpp(Suite):
    backend = "llama-cpp"
    has_prompt_logprobs = False
    option: ClassVar = {"dry_multiplier": 100}
    wrong_option: ClassVar = {"lora": "none"}

    @staticmethod
    def launch(model, folder):
        return save_gguf(model, folder / "tiny.gguf"), ["--kv-tokens=65536"]

    def work(self, engine):
        key = {"Authorization": f"Bearer {engine.environ()['LLAMA_API_KEY']}"}
        slots = httpx.get(f"{address_of(engine)}/slots", headers=key, trust_env=False).json()
        decoded = sum(each["n_decoded"] for slot in slots for each in slot.get("next_token", []))
        return sum(slot["is_processing"] for slot in slots), decoded

    def test_a_follow_up_is_cached_for_its_own_salt_alone(self, cluster):
        def cached(salt):
            return cluster.complete(random_prompt(200), cache_salt=salt).usage["prompt_tokens_details"]["cached_tokens"]

        assert [cached("one"), cached("one"), cached("other")] == [0, 199, 0]

    def test_tokens_that_split_a_character_keep_their_chance(self, cluster):
        """Two tokens with no other near, one of which the engine's stream leaves out."""
        biases = {str(0xE4): 60, str(ord("a")): 60}
        shares = []
        for max_tokens in (1, 2):  # one token is not streamed
            choices, _ = cluster.choices(PROMPT, n=128, max_tokens=max_tokens, temperature=5, logit_bias=biases)
            shares.append(np.mean([choice["token_ids"][0] == 0xE4 for choice in choices]))
        assert 0.3 < shares[0] < 0.7
        assert shares[1] == pytest.approx(shares[0], abs=0.15)

    @pytest.mark.parametrize("limit", [{"top_k": 2}, {"top_p": 0.6}, {"min_p": 0.75}])
    def test_a_token_that_is_sampled_again_passes_the_filters(self, cluster, oracle, limit):
        logprobs = oracle(PROMPT)[-1]
        wanted = {0xE4: 30.0, ord("a"): 29.9, 0xE5: 29.5, 0xE6: 29.0}
        biases = {str(token_id): level - logprobs[token_id].item() for token_id, level in wanted.items()}
        choices, _ = cluster.choices(PROMPT, n=48, max_tokens=2, logit_bias=biases, **limit)
        assert {choice["token_ids"][0] for choice in choices} == {0xE4, ord("a")}

    @pytest.mark.parametrize("penalty", [1e-9, 1e9])
    def test_a_grammar_holds_under_any_repetition_penalty(self, cluster, penalty):
        answer = cluster.complete(
            PROMPT, max_tokens=12, repetition_penalty=penalty, structured_outputs={"regex": "[AB]{99}"}
        )
        assert set(answer.text) <= {"A", "B"}

    def test_the_pool_may_be_larger_than_the_models_context(self, cluster):
        assert cluster.nodes()[0]["pages"]["total"] == 65536 // 32


@pytest.fixture
def deployment(file, tmp_path):
    with Deployment(file, tmp_path) as deployment:
        yield deployment


@contextmanager
def llama_server(file, port, *flags):
    command = [program("llama-server"), "-m", file, "--port", port, "-t", 1, "-c", CONTEXT, "--api-key", "sesame"]
    with subprocess.Popen(
        list(map(str, [*command, *flags])), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:

        def is_ready():
            try:
                return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
            except httpx.TransportError:
                assert server.poll() is None

        try:
            eventually(is_ready)
            yield server
        finally:
            server.kill()


@pytest.mark.slow
def test_streams_leave_an_engine_that_freezes_or_drains(deployment):
    deployment.serve("--backend=llama.cpp", "--unified=2", "--node-timeout=2", LONG)

    def node_of(stream):
        return next(node for node in deployment.nodes() if node["id"] == stream.node_ids[-1])

    with endless(deployment) as stream:
        node = node_of(stream)
        with frozen((engine := engine_of(node)).pid):
            stream.read_beyond(node["id"])
            eventually(lambda: has_ended(engine))
        deployment.wait_for_nodes(2, without=node["id"])
    with endless(deployment) as stream:
        engine = engine_of(node := node_of(stream))
        assert deployment.command("drain", node["id"]).returncode == 0
        stream.read_beyond(node["id"])
        eventually(lambda: has_ended(engine))
    assert "no KV moves" in deployment.command("scale", "--prefill=1").stderr
    assert deployment.command("scale", "--unified=2").returncode == 0


@pytest.mark.slow
def test_answers_that_outgrow_the_pool_together_all_end(deployment):
    deployment.serve("--backend=llama_cpp", "--kv-tokens=1024", "--max-num-seqs=4")
    answers = [deployment.submit(PROMPT, max_tokens=900, logit_bias=LETTERS, seed=seed) for seed in range(6)]
    assert [len(answer.result().text) for answer in answers] == [900] * 6
    assert deployment.metric("preemptions_total") > 0
    full = deployment.complete(random_prompt(1022), max_tokens=2, logit_bias=LETTERS)
    assert (len(full.text), full.finish_reason) == (2, "length")
    cut = deployment.complete(random_prompt(1023), max_tokens=2, logit_bias=LETTERS)
    assert (len(cut.text), cut.finish_reason) == (1, "length")
    deployment.wait_until_clean()


def test_an_engine_that_runs_already_is_attached_and_waited_for(deployment, file):
    url = f"--backend-url=http://127.0.0.1:{(port := free_port())}"
    deployment.master("--failover-timeout=600")
    with ExitStack() as stack:
        server = stack.enter_context(llama_server(file, port))
        node = deployment.node("unified", url, "--backend-api-key=sesame")
        own = deployment.node("unified", "--backend=llama-cpp", url)
        deployment.wait_for_nodes(1)
        assert "the backend is llama-cpp, since" in node.log
        assert own.wait() == 1
        assert "give its key with --backend-api-key" in own.log
        with endless(deployment) as stream:
            server.kill()
            deployment.wait_for_nodes(0)
            second = stack.enter_context(llama_server(file, port))
            stream.read_beyond(stream.node_ids[0])
        node.terminate()
        assert (node.wait(), second.poll()) == (0, None)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["-c", 2048, "-np", 4], ["-c", 512, "-np", 4, "-kvu"]], ids=["apart", "shared"])
def test_all_slots_of_an_attached_engine_are_used_unless_they_share_too_small_a_pool(deployment, file, flags):
    with llama_server(file, port := free_port(), *flags):
        deployment.serve(f"--backend-url=127.0.0.1:{port}", "--backend-api-key=sesame")
        choices, _ = deployment.choices(PROMPT, n=4, max_tokens=400, logit_bias=LETTERS)
        assert [len(choice["text"]) for choice in choices] == [400] * 4
        assert deployment.nodes()[0]["pages"]["total"] == 2048 // 32
        assert (deployment.metric("preemptions_total") > 0) == ("-kvu" in flags)


def test_an_engine_with_another_vocabulary_is_refused(file, tmp_path, cache_dir):
    def shift(writer):
        tokens = writer.kv_data[0]["tokenizer.ggml.tokens"].value
        tokens[:200] = tokens[1:200] + tokens[:1]

    other = save_gguf(load_random_model(tmp_path), tmp_path / "other.gguf", amend=shift)
    with llama_server(other, port := free_port()):
        outcome = run_baton(
            "unified",
            file,
            f"--backend-url=127.0.0.1:{port}",
            "--backend-api-key=sesame",
            f"--master=127.0.0.1:{free_port()}",
            "--device=auto",
        )
    assert outcome.returncode == 1
    assert "The engine's vocabulary is not that of" in outcome.stderr


def test_python_gets_the_engine_that_a_model_needs(tmp_path, cache_dir, capfd):
    model = load_random_model(tmp_path, head_dim=16)
    file = save_gguf(model, tmp_path / "other.gguf", architecture="internlm2")
    with baton.LLM(file, threads=1, max_model_len=64, backend_args=["--alias", "a b"]) as llm:
        assert llm.chat("Hello", max_tokens=5, ignore_eos=True, **GREEDY).completion_tokens == 5
        (node,) = httpx.get(f"{llm.url}/cluster", trust_env=False).json()["nodes"]
        engine = engine_of(node)
        assert engine.cmdline()[-2:] == ["--alias", "a b"]
        assert not [name for name in engine.environ() if "BATON" in name]
        assert node["max_tokens"] == 64
    assert llm.get_stats().backend == "llama-cpp"
    assert llm.get_stats().peak_memory_bytes > 1e6
    assert "the backend is llama-cpp, since it is installed and reads GGUF files" in capfd.readouterr().err
    eventually(lambda: has_ended(engine))


@pytest.mark.slow
def test_an_engine_that_cannot_start_on_a_file_from_the_hub_says_why(file, tmp_path):
    with Hub(file.parent, tmp_path) as hub:
        flags = f"--model={NAME}/{file.name}", "--backend=llama-cpp", "--", "--no-such-flag"
        outcome = run_baton("generate", "Hi", *flags, **hub.environment)
    assert outcome.returncode == 1
    assert "llama-server exited with status 1: error: invalid argument: --no-such-flag" in outcome.stderr
    assert "Traceback" not in outcome.stderr
