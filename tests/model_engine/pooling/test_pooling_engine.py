"""Embedding models and cross-encoders in an engine, against `transformers`."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.launcher.backend_choice import choose_backend
from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.protocol.messages import PoolingText
from baton_common.settings import (
    Dtype,
    ExternalEngineSettings,
    KernelBackendName,
    ModelSettings,
    NodeSettings,
    Quantization,
)
from model_engine.execution.gpu_footprint import gpu_footprint
from model_engine.parallel.shard_layout import ShardLayout
from model_engine.pooling.engine import PoolingEngine
from model_engine.weights import WeightLoader
from pd_master.errors import RequestError
from pd_master.text.pooling_tokenizer import LengthLimit, PoolingTokenizer
from pd_master.text.tokenizer import Tokenizer
from tests.support.pooling_models import HIDDEN, KINDS, POSITIONS, Oracle, save_embedder, save_reranker, write_json

TEXTS = ["", "a_b", "A wren is a small brown bird, with a loud song.", "Long. " * 40]
LIMIT = LengthLimit(POSITIONS, truncates=True)
TOLERANCE = 2e-3  # keys and values are in float16


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"), dense=(HIDDEN, 10))


@pytest.fixture
def load(cache_dir):
    def load(folder, **settings):
        checkpoint = Checkpoint(ModelSettings(str(folder), cache_dir=cache_dir))
        engine = PoolingEngine(checkpoint, NodeSettings(**{"threads": 1, "device": "cpu", **settings}))
        return engine, PoolingTokenizer(Tokenizer(checkpoint, checkpoint.load_tokenizer()), checkpoint.pooling)

    return load


def embed(loaded, texts=TEXTS, prompt_name=None):
    engine, tokenizer = loaded
    return engine.run(tokenizer.encode(texts, "input", prompt_name, LIMIT, add_special_tokens=True))


@pytest.mark.parametrize("kind", KINDS)
def test_each_architecture_embeds_as_transformers_does(kind, load, tmp_path, caplog):
    oracle = Oracle(save_embedder(tmp_path, kind))
    np.testing.assert_allclose(embed(load(tmp_path)), list(map(oracle.embedding, TEXTS)), atol=TOLERANCE)
    assert "unused" not in caplog.text


@pytest.mark.parametrize("kind", ["bert", "distilbert", "mpnet", "xlm-roberta"])
def test_a_cross_encoder_scores_and_truncates_pairs_as_transformers_does(kind, load, tmp_path):
    oracle = Oracle(save_reranker(tmp_path, kind))
    engine, tokenizer = load(tmp_path)
    for query in TEXTS[1:]:
        documents = [*TEXTS[1:], "Longer. " * 40, "x" * 100]
        pairs = tokenizer.encode_pairs(query, documents, LIMIT, None)
        assert [list(pair.token_ids) for pair in pairs] == [
            oracle.inputs(query, each).input_ids[0].tolist() for each in documents
        ]
        expected = [oracle.score(query, document) for document in documents]
        np.testing.assert_allclose(engine.run(pairs)[:, 0], expected, atol=TOLERANCE)
        assert np.ptp(expected) > 10 * TOLERANCE


def test_a_long_query_may_not_be_repeated_without_bound(load, tmp_path):
    _, tokenizer = load(save_reranker(tmp_path))
    with pytest.raises(RequestError, match="documents: they come to 4,098,048 tokens"):
        tokenizer.encode_pairs("q" * 2000, ["d"] * 2048, LengthLimit(8192, truncates=False), None)


def test_every_pooling_mode_leaves_out_a_prompt_if_told_to(load, tmp_path):
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    save_embedder(tmp_path, pooling={"pooling_mode": modes, "include_prompt": False})
    prompts = {"prompts": {"query": "Q: ", "document": ""}, "default_prompt_name": "query"}
    write_json(tmp_path / "config_sentence_transformers.json", prompts)
    write_json(tmp_path / "sentence_bert_config.json", {"do_lower_case": True})
    oracle, loaded = Oracle(tmp_path), load(tmp_path)

    def pooled(states, skipped):
        x, weights = states[skipped:], torch.arange(1.0, len(states) + 1)[skipped:]
        return torch.cat([x[-1], x[0], x.amax(0), x.mean(0), x.sum(0) / len(x) ** 0.5, weights @ x / weights.sum()])

    for name, prompt, skipped in ((None, "q: ", 4), ("document", "", 0)):
        expected = [oracle.embedding(prompt + text.lower(), lambda x, n=skipped: pooled(x, n)) for text in TEXTS]
        np.testing.assert_allclose(embed(loaded, prompt_name=name), expected, atol=TOLERANCE)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({}, TOLERANCE),
        pytest.param({"quantization": Quantization.INT8}, 0.05, marks=pytest.mark.slow),
        ({"kernels": KernelBackendName.REFERENCE}, TOLERANCE),
    ],
    ids=["cpu", "int8", "reference"],
)
def test_each_backend_embeds_through_a_dense_layer(settings, tolerance, embedder, load):
    loaded = load(embedder, **settings)
    assert loaded[0].numerics.startswith(settings.get("kernels", "cpu"))
    np.testing.assert_allclose(embed(loaded), list(map(Oracle(embedder).embedding, TEXTS)), atol=tolerance)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({}, TOLERANCE), ({"kernels": KernelBackendName.REFERENCE}, TOLERANCE), ({"dtype": Dtype.BFLOAT16}, 0.01)],
    ids=["cpu", "reference", "bfloat16"],
)
def test_mpnets_biases_reach_across_blocks_of_attention(settings, tolerance, load, tmp_path):
    save_embedder(tmp_path, "mpnet", {"pooling_mode": "lasttoken"}, max_position_embeddings=602)
    (engine, _), oracle, text = load(tmp_path, **settings), Oracle(tmp_path), "".join(map(str, range(230)))
    token_ids = tuple(oracle.inputs(text, max_length=600).input_ids[0].tolist())
    expected = oracle.embedding(text, lambda states: states[-1], max_length=600)
    np.testing.assert_allclose(engine.run([PoolingText(token_ids)])[0], expected, atol=tolerance)


def test_the_files_of_old_checkpoints_are_read(embedder, load, tmp_path):
    """They have PyTorch's format, TensorFlow's names for a norm's weights, and only a list of words for a tokenizer."""
    folder = shutil.copytree(embedder, tmp_path / "model")
    for file in folder.rglob("model.safetensors"):
        names = {
            name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            for name in load_file(file)
        }
        torch.save(
            {names[name]: tensor for name, tensor in load_file(file).items()}, file.with_name("pytorch_model.bin")
        )
        file.unlink()
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nwren\n##s\n")
    np.testing.assert_array_equal(embed(load(folder), ["Wrens"]), load(embedder)[0].run([PoolingText((2, 5, 6, 3))]))


def test_a_text_that_gives_nan_harms_no_other_then_or_later(embedder, load, tmp_path):
    file = shutil.copytree(embedder, tmp_path / "model") / "model.safetensors"
    tensors = load_file(file)
    tensors["embeddings.word_embeddings.weight"][ord("~")] = torch.nan
    save_file(tensors, file)
    loaded = load(file.parent)
    expected = embed(loaded)
    spoilt, *others = embed(loaded, ["~" * 150, *TEXTS])
    assert np.isnan(spoilt).all()
    np.testing.assert_array_equal([others, embed(loaded)], [expected] * 2)


def test_a_vectors_bits_depend_on_neither_the_batch_nor_the_threads_nor_the_pages(embedder, load):
    draw = random.Random(0)
    texts = [PoolingText(tuple(draw.choices(range(256), k=length))) for length in (1, 2, 7, 31, 33, 64, 160, 9)]
    (engine, _), (other, _) = load(embedder), load(embedder, threads=2, page_size=5)
    alone = np.concatenate([engine.run([text]) for text in texts])
    np.testing.assert_array_equal(engine.run(texts), alone)
    np.testing.assert_array_equal(other.run(texts[::-1])[::-1], alone)
    np.testing.assert_array_equal(engine.run(texts[:1] * engine.step_texts), alone[[0] * engine.step_texts])


def test_the_context_is_the_saved_one_and_may_be_raised_to_the_positions_that_there_are(tmp_path):
    write_json(save_embedder(tmp_path, "roberta") / "sentence_bert_config.json", {"max_seq_length": 50})
    lengths = [
        Checkpoint(ModelSettings(str(tmp_path), max_model_len=each)) for each in (None, POSITIONS, POSITIONS + 1)
    ]
    assert [each.max_model_len for each in lengths[:2]] == [50, POSITIONS]
    with pytest.raises(SetupError, match=f"has a context of {POSITIONS}"):
        lengths[2].max_model_len  # noqa: B018


def test_a_gpu_is_planned_for_the_weights_and_no_kv(embedder, cache_dir):
    checkpoint, settings = Checkpoint(ModelSettings(str(embedder), cache_dir=cache_dir)), NodeSettings()
    weights = WeightLoader(checkpoint, settings.dtype, settings.quantization)
    size_bytes, state, _ = gpu_footprint(checkpoint, weights, ShardLayout(), in_float32=True)
    assert (size_bytes, state) == (pytest.approx((embedder / "model.safetensors").stat().st_size, rel=0.1), [])


def _module(name, path=""):
    return {"type": f"sentence_transformers.models.{name}", "path": path}


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", None, "no modules.json"),
        ("modules.json", [_module("Transformer"), _module("Dense", "2_Dense")], r"modules \[Transformer, Dense\]"),
        ("modules.json", [_module("Transformer"), _module("Pooling", "1_Pooling"), {"type": "own.Dense"}], "own.Dense"),
        ("modules.json", [_module("Transformer"), _module("Pooling", "../1_Pooling")], "outside its folder"),
        ("modules.json", [3], "Cannot read"),
        ("1_Pooling/config.json", None, "There is no"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode=median"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual=True"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.GELU"}, "GELU"),
        ("2_Dense/config.json", {"out_features": 11}, "does not hold the tensors"),
        ("2_Dense/model.safetensors", None, "no weights in 2_Dense"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length=32"),
        ("config_sentence_transformers.json", {"truncate_dim": 4}, "truncate_dim=4"),
        ("config.json", {"position_embedding_type": "alibi"}, "position_embedding_type=alibi"),
        ("config.json", {"model_type": "electra"}, "'electra', and Baton embeds only with bert"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "code of its own"),
    ],
)
def test_what_baton_does_not_implement_is_refused_by_name(file, change, message, embedder, load, tmp_path):
    path = shutil.copytree(embedder, tmp_path / "model") / file
    if change is None:
        path.unlink()
    else:
        write_json(
            path, json.loads(path.read_text()) | change if isinstance(change, dict) and path.exists() else change
        )
    with pytest.raises(SetupError, match=message):
        load(tmp_path / "model")


def test_a_classifier_with_several_labels_is_no_reranker(load, tmp_path):
    with pytest.raises(SetupError, match="3 labels"):
        load(save_reranker(tmp_path, num_labels=3))


@pytest.mark.parametrize(
    ("node", "backend", "message"),
    [({"tp": 2}, "auto", "--tp"), ({"kv_tokens": 99}, "baton", "--kv-tokens"), ({}, "vllm", "only --backend baton")],
)
def test_flags_for_generation_are_refused(node, backend, message, embedder):
    checkpoint = Checkpoint(ModelSettings(str(embedder)))
    with pytest.raises(SetupError, match=message):
        choose_backend(checkpoint, NodeSettings(**node), ExternalEngineSettings(backend), None)
