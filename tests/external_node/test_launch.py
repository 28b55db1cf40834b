import os

import gguf
import numpy as np
import pytest

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.settings import ExternalEngineSettings, ModelSettings, NodeSettings
from baton_common.system.peak_memory import PeakMemorySampler
from external_node.adapters import ADAPTERS
from external_node.adapters.interface import ExternalLaunchConfig
from external_node.adapters.llama_cpp import GgufFootprint
from tests.support.gguf_files import Type, load_random_model, save_gguf

MIB = 1 << 20


@pytest.fixture
def command(tiny_model, file, cache_dir, install, tmp_path):
    def run(backend, output="", max_model_len=None, n_gpu_layers=None, **node):
        adapter = ADAPTERS[backend]
        model = ModelSettings(
            str(file if adapter.reads_gguf else tiny_model), max_model_len=max_model_len, cache_dir=cache_dir
        )
        settings = NodeSettings(**node), ExternalEngineSettings(backend, n_gpu_layers=n_gpu_layers)
        made = adapter.command(
            ExternalLaunchConfig(
                install(adapter.program, output), Checkpoint(model), *settings, 1234, "sesame", tmp_path
            )
        )
        assert "sesame" not in " ".join(made.argv)
        return {**dict(zip(made.argv, made.argv[1:], strict=False)), **made.environment}

    return run


def test_memory_flags_become_each_engines_own(command):
    given = {"max_model_len": 9000, "gpu_memory_utilization": 0.5}
    assert command("vllm", **given).items() >= {"--max-model-len": "9000", "--gpu-memory-utilization": "0.5"}.items()
    assert command("sglang", **given).items() >= {"--context-length": "9000", "--mem-fraction-static": "0.44"}.items()
    assert command("llama-cpp", **given)["--ctx-size"] == "9000"


def test_the_defaults_fit_a_small_gpu_that_has_a_desktop_on_it(command, install):
    install("nvidia-smi", "0, GPU-a, 8192, 6656\n1, GPU-b, 24576, 24576")
    assert command("vllm").items() >= {"--max-model-len": "8192", "--gpu-memory-utilization": "0.75"}.items()
    assert (
        command("vllm", device="cuda:1").items()
        >= {"CUDA_VISIBLE_DEVICES": "GPU-b", "--gpu-memory-utilization": "0.9"}.items()
    )
    with pytest.raises(SetupError, match="There is no cuda:2"):
        command("vllm", device="cuda:2")


def test_auto_offloads_the_layers_that_fit_what_is_free(command, caplog):
    """Each of the three layers has 192 MiB of KV, and the runtime takes 384."""

    def layers(free_mib, **options):
        listing = f"Available devices:\n  CUDA0: GeForce RTX 4060 (8192 MiB, {free_mib} MiB free)"
        return int(command("llama-cpp", listing, kv_tokens=1 << 20, **options)["--n-gpu-layers"])

    assert [layers(free_mib) for free_mib in (300, 400, 600, 800, 1000)] == [0, 1, 2, 3, 4]
    assert layers(8000, gpu_memory_utilization=0.1) == 3
    assert (layers(8000, device="cpu"), layers(0, n_gpu_layers="2"), layers(0, n_gpu_layers="all")) == (0, 2, 4)
    caplog.clear()
    assert command("llama-cpp", "Available devices:\n  BLAS: MKL (0 MiB, 0 MiB free)")["--n-gpu-layers"] == "0"
    assert not caplog.text


def test_layers_count_with_their_own_sizes_from_the_last(tmp_path, cache_dir):
    def type_of(name):
        return Type.F32 if ".2." in name else Type.Q4_0

    file = save_gguf(load_random_model(tmp_path), tmp_path / "mixed.gguf", type_of)
    footprint = GgufFootprint(**Checkpoint(ModelSettings(str(file), cache_dir=cache_dir)).gguf_footprint)
    tensors = gguf.GGUFReader(file).tensors
    small, _, large = sizes = [sum(t.n_bytes for t in tensors if t.name.startswith(f"blk.{n}.")) for n in range(3)]
    assert (footprint.weight_bytes, large > 5 * small) == (sizes, True)
    head = footprint.output_bytes + 512 * 258 * 4
    assert [footprint.layers_within(head + more, 0, 1) for more in (-1, 2 * small, large, large + small)] == [
        0,
        1,
        2,
        3,
    ]


def test_a_recurrent_state_limits_the_slots(tmp_path, cache_dir):
    def amend(writer):
        writer.add_ssm_inner_size(1 << 16)
        writer.add_ssm_state_size(1 << 10)
        writer.add_tensor("blk.1.ssm_a", np.ones(4, np.float32))

    file = save_gguf(load_random_model(tmp_path), tmp_path / "hybrid.gguf", architecture="jamba", amend=amend)
    footprint = GgufFootprint(**Checkpoint(ModelSettings(str(file), cache_dir=cache_dir)).gguf_footprint)
    assert (footprint.state_bytes, footprint.limit_slots(64)) == ([0, 256 * MIB, 0], 4)


def test_the_peak_counts_the_engines_own_part_of_the_gpu(install):
    install("nvidia-smi", f"{os.getpid()}, 700\n1, 5000\n2, [N/A]")
    assert PeakMemorySampler(os.getpid()).peak().gpu_bytes == 700 * MIB
