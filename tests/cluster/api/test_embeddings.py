"""Embeddings and reranking over HTTP, on one cluster whose first model embeds."""

import math
import os
import shlex
import signal

import numpy as np
import pytest

import baton
from tests.support.deployment import Deployment, assert_error, eventually, frozen, run_baton
from tests.support.pooling_models import HIDDEN, POSITIONS, Oracle, save_embedder, save_reranker

TEXTS = ["A wren.", "", "Trout swim in cold streams. " * 5, "中文"]
MANY = [f"Text {number}. " * (1 + number % 9) for number in range(300)]
LONG = "Far too long. " * 5000
QUERY = "Which is a bird?"
KEYS = """version = 1
[keys]
ada = {key = "none", admin = true}
poor = {key = "sk-poor", tokens_per_minute = 10}
"""


@pytest.fixture(scope="module")
def embedder(tmp_path_factory, cache_dir):
    return save_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return save_reranker(tmp_path_factory.mktemp("reranker"))


@pytest.fixture(scope="module")
def cluster(embedder, reranker, tmp_path_factory):
    """The nodes have room for few batches, so that a named key's others wait in the fair queue."""
    folder = tmp_path_factory.mktemp("pooling")
    (folder / "keys.toml").write_text(KEYS)
    flags = "--served-model-name=vectors", f"--api-key-file={folder / 'keys.toml'}", "--node-timeout=600"
    with Deployment(embedder, folder, api_key="none") as deployment:
        added = f"--add-model=scores={shlex.quote(str(reranker))} --threads=1"
        yield deployment.serve(*flags, "--max-num-seqs=8", added)
        deployment.wait_until_clean()


def embed(cluster, texts, **fields):
    reply = cluster.http.post("/v1/embeddings", json={"input": texts, **fields})
    assert reply.status_code == 200, reply.text
    return [each["embedding"] for each in reply.json()["data"]]


def rerank(cluster, documents, path="/v1/rerank", **fields):
    reply = cluster.http.post(path, json={"query": QUERY, "documents": documents, **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()["results"]


def test_the_openai_client_gets_the_vectors_of_transformers(cluster, embedder):
    reply = cluster.openai.embeddings.create(model="vectors", input=TEXTS)  # which asks for base 64
    vectors = [each.embedding for each in reply.data]
    np.testing.assert_allclose(vectors, list(map(Oracle(embedder).embedding, TEXTS)), atol=2e-3)
    assert ([each.index for each in reply.data], reply.model) == ([0, 1, 2, 3], "vectors")
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(len(text.encode()) + 2 for text in TEXTS)
    assert embed(cluster, TEXTS) == vectors
    assert embed(cluster, TEXTS[0]) == vectors[:1]
    first = np.array(vectors[0][:8])
    np.testing.assert_allclose(embed(cluster, TEXTS[0], dimensions=8)[0], first / np.linalg.norm(first), atol=1e-6)


def test_token_ids_give_the_same_vector_as_their_text(cluster):
    token_ids, expected = (
        cluster.http.post("/tokenize", json={"prompt": "A wren."}).json()["tokens"],
        embed(cluster, "A wren."),
    )
    assert embed(cluster, token_ids) == embed(cluster, token_ids[1:-1], add_special_tokens=True) == expected
    assert embed(cluster, [token_ids] * 2) == expected * 2
    assert (
        embed(cluster, token_ids[1:-1], add_special_tokens=False)
        == embed(cluster, "A wren.", add_special_tokens=False)
        != expected
    )
    for foreign in (token_ids[1:-1], [9906, 1917]):
        reply = cluster.http.post("/v1/embeddings", json={"input": [foreign]})
        assert_error(reply, 400, "input[0]")
        assert "check_embedding_ctx_length=False" in reply.text


def test_a_long_text_is_cut_only_on_request(cluster, embedder):
    assert len(embed(cluster, LONG[: POSITIONS - 2])) == 1
    reply = cluster.http.post("/v1/embeddings", json={"input": ["Short.", LONG[: POSITIONS - 1]]})
    assert_error(reply, 400, "input[1]")
    assert reply.json()["error"]["code"] == "context_length_exceeded"
    oracle = Oracle(embedder)
    for fields, length in (
        ({"truncate": True}, POSITIONS),
        ({"truncate_prompt_tokens": -1}, POSITIONS),
        ({"truncate_prompt_tokens": 9}, 9),
    ):
        np.testing.assert_allclose(
            embed(cluster, LONG, **fields)[0], oracle.embedding(LONG[:999], max_length=length), atol=2e-3
        )


def test_documents_come_back_in_the_order_of_the_cross_encoders_scores(cluster, reranker):
    documents, oracle = ["A wren.", "A trout swims.", "x" * 50, "中文"], Oracle(reranker)
    logits = [oracle.score(QUERY, document) for document in documents]
    results = rerank(cluster, documents)
    assert [each["index"] for each in results] == np.argsort(logits)[::-1].tolist()
    for each in results:
        assert each["relevance_score"] == pytest.approx(1 / (1 + math.exp(-logits[each["index"]])), abs=1e-3)
        assert each["document"] == {"text": documents[each["index"]]}
    assert rerank(cluster, [{"text": each} for each in documents], "/v2/rerank", top_n=2, model="scores") == results[:2]
    (best,) = rerank(cluster, documents, "/rerank", top_n=1, return_documents=False, raw_scores=True)
    assert best == {"index": results[0]["index"], "relevance_score": pytest.approx(max(logits), abs=2e-3)}
    assert rerank(cluster, [LONG], max_tokens_per_doc=7, return_documents=False) == rerank(
        cluster, [LONG[:7]], return_documents=False
    )


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/embeddings", {}, "input"),
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"input": ["a", 1]}, "input"),
        ("/v1/embeddings", {"input": [[]], "add_special_tokens": False}, "input[0]"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input"),
        ("/v1/embeddings", {"input": "a", "dimensions": HIDDEN + 1}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "query"}, "prompt_name"),
        ("/v1/embeddings", {"input": "a", "input_type": "query"}, "input_type"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": "a", "model": "scores"}, "model"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "model": "vectors"}, "model"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": ["b", {"image": "c"}]}, "documents[1]"),
        ("/v1/rerank", {"query": "a", "documents": ["b", LONG]}, "documents[1]"),
        ("/v1/rerank", {"query": LONG, "documents": ["b"]}, "query"),
        ("/v1/completions", {"prompt": "a"}, "model"),
    ],
)
def test_a_bad_request_gets_an_error_that_names_its_field(cluster, path, body, param):
    assert_error(cluster.http.post(path, json=body), 400, param)


def test_the_python_api_embeds_and_reranks(cluster):
    with baton.LLM(url=cluster.url, api_key="none") as llm:
        assert llm.embed([*TEXTS, LONG], truncate=True) == embed(cluster, [*TEXTS, LONG], truncate=True)
        expected = [(each["index"], each["relevance_score"]) for each in rerank(cluster, TEXTS)]
        assert llm.rerank(QUERY, TEXTS, top_n=3) == expected[:3]
        with pytest.raises(baton.BatonError, match="maximum context length"):
            llm.embed([LONG])


def test_they_count_for_their_key_and_model_and_not_for_the_figures_of_generation(cluster):
    models = {
        each["id"]: (each["task"], each.get("dimensions")) for each in cluster.http.get("/v1/models").json()["data"]
    }
    assert models == {"vectors": ("embed", HIDDEN), "scores": ("rerank", None)}
    before, poor = cluster.metrics(), {"Authorization": "Bearer sk-poor"}
    statuses = [cluster.http.post("/v1/embeddings", json={"input": "x" * 98}, headers=poor).status_code for _ in "12"]
    assert statuses == [200, 429]
    after = cluster.metrics()
    assert after.sum("key_tokens_total", key="poor", kind="prompt") == 100
    assert after.sum("pooling_duration_seconds_count") > before.sum("pooling_duration_seconds_count")
    for name in ("slo_requests_total", "time_to_first_token_seconds_count", "request_duration_seconds_count"):
        assert after.sum(name) == 0


@pytest.mark.slow
def test_a_request_survives_its_node_and_one_that_is_abandoned_leaves_nothing(cluster):
    expected = embed(cluster, MANY)
    assert [embed(cluster, MANY[index])[0] for index in (0, 150, 299)] == [expected[index] for index in (0, 150, 299)]
    (node,) = (each for each in cluster.nodes() if each["model"] == "vectors")

    def queued():
        return cluster.http.get("/cluster").json()["queued"]

    with frozen(node["pid"]):
        with pytest.raises(Exception, match="timed out"):
            cluster.http.post("/v1/embeddings", json={"input": MANY}, timeout=0.2)
        eventually(lambda: cluster.metric("requests_ended_total", outcome="disconnected") and not queued())
        waiting = cluster.background.submit(embed, cluster, MANY)
        eventually(queued)
        os.kill(node["pid"], signal.SIGKILL)
    assert waiting.result() == expected
    assert cluster.metric("failovers_total") > 0


@pytest.mark.slow
def test_beside_a_chat_model_each_request_finds_its_own_and_a_drain_loses_none(deployment, embedder, unified):
    deployment.master()
    deployment.node("unified")
    nodes = [deployment.node("unified", "--add-as=vectors", model=embedder) for _ in range(2)]
    deployment.wait_for_nodes(3)
    assert deployment.complete("Hi").token_ids == unified.complete("Hi").token_ids
    assert "needs a reranking model" in deployment.http.post("/rerank", json={"query": "a", "documents": ["b"]}).text
    expected = embed(deployment, MANY)
    assert all(node["tokens_computed"] for node in deployment.nodes())
    requests = [deployment.background.submit(embed, deployment, MANY) for _ in range(8)]
    nodes[0].terminate()
    assert [request.result() for request in requests] == [expected] * 8
    assert (nodes[0].wait(), deployment.metric("failovers_total")) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [("serve", "--port=0", "--prefill=1", "--decode=1"), ("decode",)])
def test_the_split_roles_are_refused(arguments, embedder):
    ended = run_baton(*arguments, embedder)
    assert ended.returncode == 1
    assert "moves no KV" in ended.stderr
