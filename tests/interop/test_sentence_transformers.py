"""Real embedding models and a real cross-encoder, against the library that they were saved with."""

import numpy as np
import pytest
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling

import baton

MINI_LM, CROSS_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "Berlin has about 3.7 million inhabitants.",
    "Berlin is known for its museums.",
    "Die Hauptstadt zählt über drei Millionen Einwohner.",
    "柏林是德国的首都。 😀",
    "  A wren [SEP] is a small brown bird.\n",
    "",
    "The city grew quickly in the nineteenth century, as its factories drew workers from afar. " * 60,
]


def assert_agree(ours, theirs):
    lengths = np.linalg.norm(ours, axis=1), np.linalg.norm(theirs, axis=1)
    assert ((ours * theirs).sum(axis=1) / lengths[0] / lengths[1]).min() > 0.9999
    np.testing.assert_allclose(*lengths, rtol=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        MINI_LM,
        "intfloat/e5-small-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_a_published_model_gives_the_librarys_vectors(name, cache_dir):
    with baton.LLM(name, threads=1) as llm:
        assert_agree(llm.embed(TEXTS, truncate=True), SentenceTransformer(name).encode(TEXTS))


def test_a_model_that_the_library_saves_today_does_too(tmp_path, cache_dir):
    modules = [SentenceTransformer(MINI_LM)[0], Pooling(384, ("max", "weightedmean"), include_prompt=False)]
    model = SentenceTransformer(modules=[*modules, Dense(768, 40)], prompts={"query": "Find this: "})
    model.save(str(tmp_path), create_model_card=False)
    with baton.LLM(tmp_path, threads=1) as llm:
        for name in (None, "query"):
            assert_agree(llm.embed(TEXTS, prompt_name=name, truncate=True), model.encode(TEXTS, prompt_name=name))


def test_a_cross_encoder_gives_the_librarys_order(cache_dir):
    query, documents = "How many people live in Berlin?", list(filter(None, TEXTS))
    expected = CrossEncoder(CROSS_ENCODER).rank(query, documents)
    with baton.LLM(CROSS_ENCODER, threads=1) as llm:
        indices, scores = map(np.array, zip(*llm.rerank(query, documents, truncate=True), strict=True))
    assert indices.tolist() == [each["corpus_id"] for each in expected]
    np.testing.assert_allclose(np.log(scores / (1 - scores)), [each["score"] for each in expected], atol=0.01)


def test_langchain_embeds_when_it_sends_texts(cache_dir):
    with baton.LLM(MINI_LM, threads=1) as llm:
        client = OpenAIEmbeddings(
            model=MINI_LM, base_url=f"{llm.url}/v1", api_key="none", check_embedding_ctx_length=False
        )
        assert client.embed_documents(TEXTS[:3]) == llm.embed(TEXTS[:3])
