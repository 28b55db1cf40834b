import numpy as np
import pytest

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.settings import CpuIsa, Dtype, KernelBackendName, ModelSettings, Quantization
from tests.support.deployment import Deployment
from tests.support.engines import INT8_TOLERANCE, Probe, assert_follows
from tests.support.gguf_files import GROUPS_OF_32, K_QUANTS, Type, load_random_model, save_gguf
from tests.support.models import BOS, EOS
from tests.support.quantized_files import weights_of


@pytest.fixture
def model(tmp_path):
    return load_random_model(tmp_path / "original")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "my model.gguf"


@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        (Type.F32, "float32"),
        (Type.BF16, "bfloat16"),
        (Type.Q8_0, "q8_0"),
        (Type.Q4_0, "q4_0"),
        (Type.Q5_0, "q5_0"),
        (Type.MXFP4, "mxfp4"),
        (Type.Q5_1, "float16"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_each_type_gives_the_logits_of_its_weights(kind, precision, model, file, cache_dir):
    probe = Probe(save_gguf(model, file, lambda name: kind), cache_dir)
    assert probe.engine.fingerprint.precision == (precision if kind is Type.F32 else f"mostly-{precision}")
    assert_follows(model, probe, INT8_TOLERANCE if kind in GROUPS_OF_32 else 0.04 if kind is Type.Q5_1 else 0.02)


@pytest.mark.parametrize("kernels", [KernelBackendName.CPU, KernelBackendName.REFERENCE])
def test_types_may_be_mixed_even_within_one_matmul(kernels, tmp_path, file, cache_dir):
    model = load_random_model(tmp_path / "tied", tie_word_embeddings=True)
    kinds = {"k_proj": Type.Q8_0, "up_proj": Type.F16, "embed_tokens": Type.Q8_0}
    save_gguf(model, file, lambda name: kinds.get(name.split(".")[-2], Type.Q4_0))
    assert_follows(model, Probe(file, cache_dir, kernels=kernels), INT8_TOLERANCE if kernels == "cpu" else 0.02)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"cpu_isa": CpuIsa.AUTO}, INT8_TOLERANCE),
        ({"tp": 2}, INT8_TOLERANCE),  # it cuts through blocks
        ({"kernels": KernelBackendName.REFERENCE}, 0.02),
        ({"dtype": Dtype.FLOAT32}, 0.02),
    ],
    ids=str,
)
def test_a_mixture_of_k_quants_gives_the_logits_of_its_weights(settings, tolerance, tmp_path, file, cache_dir):
    model = load_random_model(
        tmp_path / "wide",
        hidden_size=256,
        intermediate_size=512,
        head_dim=64,
        tie_word_embeddings=True,
        initializer_range=0.05,
    )
    kinds = {"v_proj": Type.Q6_K, "down_proj": Type.Q5_K, "embed_tokens": Type.Q6_K}
    save_gguf(model, file, lambda name: kinds.get(name.split(".")[-2], Type.Q4_K))
    probe = Probe(file, cache_dir, **settings)
    assert_follows(model, probe, tolerance)
    if "cpu_isa" in settings:
        assert probe.backend.weight_bytes < 1.1 * file.stat().st_size


@pytest.mark.parametrize("kind", GROUPS_OF_32 + K_QUANTS, ids=lambda kind: kind.name)
def test_a_files_integers_keep_their_size_and_are_not_rounded_again(kind, tmp_path, file, cache_dir):
    model = load_random_model(tmp_path / "wide", hidden_size=256, intermediate_size=256, head_dim=64)
    save_gguf(model, file, lambda name: kind)
    as_stored, quantized = (
        Probe(file, cache_dir, quantization=each) for each in (Quantization.NONE, Quantization.INT8)
    )
    assert as_stored.backend.weight_bytes < 1.1 * file.stat().st_size
    assert as_stored.generate([b"abc"], 3)[0][1].tobytes() == quantized.generate([b"abc"], 3)[0][1].tobytes()


def test_the_rope_scaling_of_llama_3_is_a_tensor_of_divisors(model, tmp_path, file, cache_dir):
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
    scaled = load_random_model(tmp_path / "3", rope_parameters=rope | {"low_freq_factor": 1.0, "high_freq_factor": 4.0})
    divisors = (model.model.rotary_emb.inv_freq / scaled.model.rotary_emb.inv_freq).numpy()
    assert (divisors.min(), divisors.max()) == (1, 8)
    save_gguf(scaled, file, amend=lambda writer: writer.add_tensor("rope_freqs.weight", divisors))
    assert_follows(scaled, Probe(file, cache_dir))


def test_a_model_in_several_parts_is_read_from_all(model, file, cache_dir):
    first = save_gguf(model, file, lambda name: Type.Q8_0, split_max_tensors=12)
    assert_follows(model, Probe(first, cache_dir, kernels=KernelBackendName.REFERENCE))

    last = first.with_name("my model-00003-of-00003.gguf")
    with pytest.raises(SetupError, match="name the first"):
        Probe(last, cache_dir)
    digest = weights_of(first, cache_dir).digest
    last.write_bytes(last.read_bytes()[:-64] + bytes(64))
    assert weights_of(first, cache_dir).digest != digest
    last.unlink()
    with pytest.raises(SetupError, match=f"its part {last.name} is missing"):
        Probe(first, cache_dir)


def test_a_file_of_floats_can_be_quantized(model, file, tmp_path, cache_dir):
    save_gguf(model, file, lambda name: Type.F32)
    (_, logits), (_, expected) = (
        Probe(path, cache_dir, quantization=Quantization.INT4).generate([b"abc"], 3)[0]
        for path in (file, tmp_path / "original")
    )
    assert logits.tobytes() == expected.tobytes()


@pytest.mark.slow
def test_a_cluster_chats_with_the_files_tokenizer_and_template(model, file, tmp_path, cache_dir):
    with Deployment(save_gguf(model, file), tmp_path) as cluster:
        cluster.serve()
        messages = [{"role": "user", "content": "hi é"}]
        expected = [BOS, *b"<user>", 254, *" é".encode()]
        assert cluster.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == expected
        assert cluster.http.post("/tokenize", json={"prompt": "hi"}).json()["tokens"] == [BOS, 254]
        for stop in (255, EOS):
            reply = cluster.openai.chat.completions.create(model=str(file), messages=messages, logit_bias={stop: 100})
            assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("", "stop")
        assert cluster.complete("x", structured_outputs={"regex": "hi!{3}"}, ignore_eos=False).text == "hi!!!"


def test_a_changed_file_and_a_damaged_cache_are_read_anew(model, file, tmp_path):
    def checkpoint():
        return Checkpoint(ModelSettings(str(file), cache_dir=tmp_path / "cache"))

    for context in (100, 200):
        model.config.max_position_embeddings = context
        save_gguf(model, file)
        assert checkpoint().max_model_len == context
    (checkpoint().folder / "config.json").write_text("{}")
    assert checkpoint().max_model_len == 200


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"architecture": "mamba"}, "its architecture is mamba"),
        ({"amend": lambda writer: writer.add_uint16("split.count", 2)}, "must end in -00001-of-00002.gguf"),
        ({"amend": lambda writer: writer.add_tensor("output.bias", np.ones(258))}, "output.bias"),
        ({"amend": lambda writer: writer.kv_data[0].pop("llama.block_count")}, "it has no llama.block_count"),
    ],
    ids=["architecture", "split", "bias", "a missing size"],
)
def test_what_baton_cannot_run_is_refused_by_name(options, complaint, model, file, cache_dir):
    with pytest.raises(SetupError, match=complaint):
        Probe(save_gguf(model, file, **options), cache_dir)


@pytest.mark.parametrize(
    ("kept", "complaint"), [(None, "No such file"), (0, "not a GGUF file"), (300, "is it whole"), (-100, "is it whole")]
)
def test_a_missing_or_short_file_is_refused(kept, complaint, model, file, cache_dir):
    if kept is not None:
        file.write_bytes(save_gguf(model, file).read_bytes()[:kept])
    with pytest.raises(SetupError, match=complaint):
        Probe(file, cache_dir)


def test_tokens_that_end_a_text_or_a_turn_of_the_template_are_stops(model, file, cache_dir):
    def amend(writer):
        writer.kv_data[0]["tokenizer.ggml.tokens"].value[249:252] = "<|endoftext|>", "<end_of_turn>", "<|im_end|>"
        writer.kv_data[0]["tokenizer.chat_template"].value += "<end_of_turn>"

    checkpoint = Checkpoint(ModelSettings(str(save_gguf(model, file, amend=amend)), cache_dir=cache_dir))
    assert checkpoint.eos_ids(checkpoint.load_tokenizer()) == {249, 250, 255, 257}
