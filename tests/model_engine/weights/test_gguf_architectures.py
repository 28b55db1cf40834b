import tracemalloc

import gguf
import numpy as np
import pytest

from baton_common.checkpoint import Checkpoint
from baton_common.errors import UnsupportedModel
from baton_common.settings import KernelBackendName, ModelSettings
from model_engine.models import model_family
from model_engine.weights import WeightPrecision, WeightSpec
from tests.support.engines import INT8_TOLERANCE, Probe, assert_follows
from tests.support.gguf_families import ARCHITECTURES, random_model
from tests.support.gguf_files import Type, save_gguf
from tests.support.quantized_files import weights_of

REFERENCE = {"kernels": KernelBackendName.REFERENCE}
# With these options, the rounding of activations cannot choose other experts.
ALL_EXPERTS = {
    **{name: {"num_experts_per_tok": 4} for name in ("mixtral", "qwen3moe", "qwen35moe", "granitemoe", "gpt-oss")},
    "gemma4-moe": {"top_k_experts": 4},
    "deepseek2": {"num_experts_per_tok": 8, "topk_group": 4},
}
ONES = np.ones(64, np.float32)


@pytest.fixture
def saved(tmp_path):
    """Returns a model, and the file to whose weights it is rounded."""

    def save(name, kind=Type.F16, changes=None, **options):
        model, options = random_model(name, **changes or {}), {"architecture": ARCHITECTURES[name], **options}
        return model, save_gguf(model, tmp_path / "model.gguf", kind if callable(kind) else lambda _: kind, **options)

    return save


def with_keys(**keys):
    """Amends a file's keys, with `__` for a dot. None removes one."""

    def amend(writer):
        for key, value in keys.items():
            writer.kv_data[0].pop(name := f"{writer.arch}.{key.replace('__', '.')}", None)
            if value is not None:
                writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))

    return amend


def with_tensor(name, values=ONES):
    return lambda writer: writer.add_tensor(name, values)


def without(*words):
    def amend(writer):
        writer.tensors[0] = {name: each for name, each in writer.tensors[0].items() if not name.endswith(words)}

    return amend


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_gives_the_logits_of_transformers(name, saved, cache_dir, caplog):
    model, file = saved(name)
    assert_follows(model, Probe(file, cache_dir, **REFERENCE))
    assert "unused" not in caplog.text


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("qwen35", Type.Q4_0),
        ("gpt-oss", Type.MXFP4),
        ("deepseek2", Type.Q8_0),
        ("gpt2", Type.Q5_0),
        ("gptneox", Type.Q8_0),
        ("gemma4-moe", Type.Q4_0),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_quantized_tensors_keep_their_codes(name, kind, saved, cache_dir):
    model, file = saved(name, kind)
    assert_follows(model, Probe(file, cache_dir, **REFERENCE))
    assert weights_of(file, cache_dir).matrix_precisions - {"float32"} == {kind.name.lower()}


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("kind", [Type.F16, Type.Q8_0], ids=lambda kind: kind.name)
def test_each_architecture_runs_on_the_cpu_kernels(name, kind, saved, cache_dir):
    model, file = saved(name, kind, ALL_EXPERTS.get(name))
    assert_follows(model, Probe(file, cache_dir), INT8_TOLERANCE if kind is Type.Q8_0 else 0.02)


@pytest.mark.parametrize("name", ["qwen35moe", "deepseek2", pytest.param("gptneox", marks=pytest.mark.slow)])
def test_ranks_read_their_own_rows_of_reordered_tensors(name, saved, cache_dir, caplog):
    model, file = saved(name, Type.Q8_0)
    assert_follows(model, Probe(file, cache_dir, tp=2, **REFERENCE))
    assert "unused" not in caplog.text


@pytest.mark.parametrize(("key_heads", "precision"), [(2, "float16"), (8, "q4_k")])
def test_a_k_quant_becomes_floats_only_if_its_blocks_are_taken_apart(key_heads, precision, saved, cache_dir):
    changes = {"linear_num_key_heads": key_heads, "linear_num_value_heads": 8}
    model, file = saved("qwen35", lambda name: Type.Q4_K if "out_proj" in name else Type.F16, changes)
    weight = WeightSpec("model.layers.0.linear_attn.out_proj.weight", (64, 256))
    assert weights_of(file, cache_dir).precision_of(weight) == precision
    assert_follows(model, Probe(file, cache_dir, **REFERENCE))


def test_a_slice_of_rows_is_read_without_the_others(saved, cache_dir):
    model, file = saved("qwen3", Type.Q8_0, {"vocab_size": 20000})
    weights, rows = weights_of(file, cache_dir), WeightSpec("model.embed_tokens.weight", (20000, 64)).rows(range(5, 9))
    tracemalloc.start()
    values, groups = weights.read(rows), weights.read_groups(rows, WeightPrecision.Q8_0)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_array_equal([values, groups.values(64)], [model.lm_head.weight.data[5:9].numpy()] * 2)
    assert peak_bytes < 20000 * 64 / 2


def as_latents_were_first_written(writer):
    sizes = {"attention__key_length": 40, "attention__value_length": 16, "attention__head_count_kv": 4}
    with_keys(**sizes, attention__key_length_mla=None, attention__value_length_mla=None)(writer)


def with_a_layer_that_drafts(writer):
    with_keys(block_count=3, nextn_predict_layers=1)(writer)
    with_tensor("blk.2.nextn.enorm.weight")(writer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mixtral", {"older": True}),
        ("deepseek2", {"older": True, "amend": as_latents_were_first_written}),
        ("deepseek2", {"changes": {"q_lora_rank": None, "norm_topk_prob": False}}),
        (
            "qwen35",
            {"older": True, "amend": with_keys(attention__recurrent_layers=None, full_attention_interval=2)},
        ),
        ("qwen35", {"amend": with_a_layer_that_drafts}),
        ("qwen3", {"architecture": "qwen3vl", "amend": with_keys(n_deepstack_layers=3)}),
        ("qwen3moe", {"architecture": "qwen3vlmoe", "amend": with_keys(rope__dimension_sections=[4, 2, 2, 0])}),
        ("qwen2", {"architecture": "llama"}),
        ("qwen2", {"amend": with_keys(use_parallel_residual=True)}),
        ("llama", {"amend": with_keys(rope__scaling__type=None, rope__scaling__factor=None, rope__scale_linear=4.0)}),
        ("smollm3", {"amend": with_keys(attention__rope_pattern=None)}),
        ("gpt-oss", {"amend": with_keys(rope__scaling__yarn_truncate=None)}),
        ("gptneox", {"changes": {"use_parallel_residual": False}}),
        ("gemma4", {"amend": with_tensor("blk.3.attn_k_norm.weight")}),  # in a layer that has no keys of its own
    ],
)
def test_older_files_and_other_forms_give_the_same_logits(name, options, saved, cache_dir):
    model, file = saved(name, **options)
    assert_follows(model, Probe(file, cache_dir, **REFERENCE))


def test_the_scores_of_the_largest_gemma_have_a_scale_of_their_own(saved, cache_dir):
    _, file = saved("gemma2", changes={"num_hidden_layers": 46})
    assert Checkpoint(ModelSettings(str(file), cache_dir=cache_dir)).config.query_pre_attn_scalar == 64 // 4


@pytest.mark.parametrize(
    ("name", "amend", "complaint"),
    [
        ("qwen3", with_keys(attention__max_alibi_bias=8.0), "its key qwen3.attention.max_alibi_bias"),
        ("qwen3", lambda writer: writer.add_uint32("prism.hadamard.version", 1), "its key prism.hadamard.version"),
        ("qwen3", lambda writer: writer.add_array("tokenizer.ggml.suppress_tokens", [1]), "suppress_tokens"),
        ("qwen3", with_keys(pooling_type=3), "pooling_type=3"),
        ("qwen3", with_keys(attention__causal=False), "attention.causal=False"),
        ("qwen3", with_keys(attention__head_count_kv=[2, 4]), r"head_count_kv=\[2, 4\]"),
        ("qwen3", with_keys(attention__value_length=16), "value_length=16"),
        ("qwen3", with_keys(block_count=1), "its tensor blk.1"),
        ("qwen3", with_keys(block_count=1 << 30), "it has 2 layers"),
        ("qwen3", with_tensor("rope_freqs.weight"), "its tensor rope_freqs.weight"),
        ("qwen3", without("token_embd.weight"), "no tensor token_embd.weight"),
        ("qwen2", with_tensor("output.bias"), "its tensor output.bias"),
        ("qwen2", with_keys(rope__scaling__attn_factor=2.0), "its key qwen2.rope.scaling.attn_factor"),
        ("llama", with_keys(rope__dimension_count=8), "rope.dimension_count=8"),
        ("llama", with_keys(rope__scaling__type="longrope"), "rope.scaling.type=longrope"),
        ("llama", without("1.ffn_up.bias"), "no tensor blk.1.ffn_up.bias"),
        ("mixtral", with_keys(expert_count=5), "do not fit the shape .* of its tensor blk.0.ffn_gate_exps.weight"),
        ("mixtral", with_keys(expert_count=1 << 30), "expert_count=1073741824"),
        ("qwen3", with_tensor("output.weight", np.ones((258, 64), np.int8)), "type I8 of its tensor output.weight"),
        ("olmo2", with_keys(attention__sliding_window=64), "its key olmo2.attention.sliding_window"),
        ("granite", with_keys(rope__scaling__finetuned=False), "rope.scaling.finetuned=False"),
        ("granitemoe", with_tensor("blk.0.ffn_up_shexp.weight"), "its tensor blk.0.ffn_up_shexp.weight"),
        ("deepseek2", with_keys(expert_gating_func=None), "expert_gating_func=1"),
        ("phi3", without("rope_factors_long.weight"), "phi3.rope.scaling.attn_factor"),
        ("gemma4", with_keys(attention__sliding_window_pattern=[True] * 4), "sliding_window_pattern="),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_change_the_answers_is_left_to_llama_cpp(name, amend, complaint, saved, cache_dir):
    checkpoint = Checkpoint(ModelSettings(str(saved(name, amend=amend)[1]), cache_dir=cache_dir))
    with pytest.raises(UnsupportedModel, match=complaint):
        model_family(checkpoint)
    assert checkpoint.max_model_len == 512
