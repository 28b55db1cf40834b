import pytest
import transformers as hf

from baton.launcher.placement import gpu_layout
from baton.launcher.settings import RoleParallelSettings
from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError, UnsupportedModel
from baton_common.settings import ModelSettings, NodeSettings, Quantization
from model_engine.backends import reference
from model_engine.models import model_family
from tests.support.engines import Probe, assert_follows
from tests.support.families import load_oracle
from tests.support.long_tail import ARCHITECTURES, save_architecture
from tests.support.models import random_prompt
from tests.support.toy_model import sequence


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_logits_follow_the_class_run_alone_and_the_prefix_is_cached(model_type, cache_dir, tmp_path):
    probe = Probe(save_architecture(model_type, tmp_path), cache_dir, cpu_isa="auto", page_size=8, chunk_tokens=50)
    assert probe.engine.numerics.startswith("transformers/")
    assert_follows(load_oracle(tmp_path), probe)
    probe.generate([random_prompt(100)], 1, cache_salt="")
    before = probe.engine.scheduler.tokens_computed
    probe.generate([random_prompt(100)], 1, cache_salt="")
    assert probe.engine.scheduler.tokens_computed - before == 4


def test_a_step_reports_progress_at_each_attention_layer(cache_dir, tmp_path):
    engine, calls = Probe(save_architecture("opt", tmp_path), cache_dir, cpu_isa="auto").engine, []
    engine.scheduler.add(sequence(0, 5, 1))
    engine.step(on_progress=lambda: calls.append(None))
    assert len(calls) > len(engine.pool.stores) > 1


@pytest.mark.parametrize(
    ("config", "complaint"),
    [(hf.BloomConfig, "attention interface"), (hf.JambaConfig, "layers of the kind"), (hf.T5Config, "no decoder")],
)
def test_what_a_config_rules_out_is_refused_without_the_weights(config, complaint, tmp_path):
    config().save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModel, match=complaint):
        model_family(Checkpoint(ModelSettings(str(tmp_path))))


def test_a_class_that_ignores_the_positions_is_refused_at_the_start(cache_dir, tmp_path):
    with pytest.raises(SetupError, match="other logits in a batch"):
        Probe(save_architecture("bart", tmp_path), cache_dir, cpu_isa="auto")


def test_a_flag_that_needs_a_file_of_ours_is_refused(cache_dir, tmp_path):
    with pytest.raises(SetupError, match="does not take --quantization"):
        Probe(save_architecture("opt", tmp_path), cache_dir, cpu_isa="auto", quantization=Quantization.INT8)


def test_little_memory_gives_one_node_and_less_a_refusal_before_the_weights_are_loaded(
    cache_dir, tmp_path, monkeypatch
):
    checkpoint = Checkpoint(ModelSettings(str(save_architecture("opt", tmp_path)), cache_dir=cache_dir))
    size_bytes = checkpoint.weight_files[0].stat().st_size
    for copies, nodes in ((4, 2), (2, 1)):
        monkeypatch.setattr(gpu_layout, "free_memory_bytes", lambda copies=copies: copies * size_bytes)
        _, counts = gpu_layout.fit_to_gpus(checkpoint, NodeSettings(device="cpu"), RoleParallelSettings(), {})
        assert sum(counts.values()) == nodes
    monkeypatch.setattr(reference, "free_memory_bytes", lambda: size_bytes // 2)
    monkeypatch.setattr(hf.AutoModelForCausalLM, "from_pretrained", None)
    with pytest.raises(SetupError, match="Too little memory"):
        Probe(tmp_path, cache_dir, cpu_isa="auto")
