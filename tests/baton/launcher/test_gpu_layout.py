"""Which GPUs are used and by which nodes. The GPUs are stand-ins, and the large models' files are sparse."""

import json
import os
from functools import cache

import psutil
import pytest
import torch
import transformers as hf

from baton.launcher.placement.cluster_layout import ReplicaPlacer
from baton.launcher.placement.gpu_layout import fit_to_gpus
from baton.launcher.placement.local_hosts import divide_memory
from baton.launcher.settings import RoleParallelSettings
from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.settings import Dtype, KernelBackendName, ModelSettings, NodeSettings, Quantization
from model_engine.backends import device_of, gpus
from model_engine.execution.gpu_footprint import gpu_footprint
from model_engine.models import model_family
from model_engine.models.scope import WeightScope
from model_engine.parallel.communicator import Communicator
from model_engine.parallel.shard_layout import ShardLayout
from model_engine.weights import WeightLoader
from tests.support.deployment import eventually
from tests.support.families import FAMILIES
from tests.support.gpu_hosts import NO_KERNEL, OLD_DRIVER, OUT_OF_MEMORY, fake_gpu, gpu_host

# Qwen2.5's: hidden size, MLP size, layers, heads and KV heads.
SHAPES = {"1.5B": (1536, 8960, 28, 12, 2), "7B": (3584, 18944, 28, 28, 4), "32B": (5120, 27648, 64, 40, 8)}
H100 = fake_gpu(79.6)


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    @cache
    def save(size):
        names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
        config, folder = hf.Qwen2Config(**dict(zip(names, SHAPES[size], strict=True))), tmp_path_factory.mktemp("big")
        config.save_pretrained(folder)
        with torch.device("meta"):
            tensors, header, end = hf.Qwen2ForCausalLM(config).state_dict(), {}, 0
        for name, tensor in tensors.items():
            offsets = [end, end := end + 2 * tensor.numel()]
            header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": offsets}
        with (folder / "model.safetensors").open("wb") as file:
            file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
            file.truncate(file.tell() + end)
        return folder

    return save


@pytest.fixture
def host(tmp_path, monkeypatch):
    def forget():
        gpus.survey_gpus.cache_clear()
        gpus.automatic_gpus.cache_clear()

    def have(*fake_gpus, **options):
        forget()
        for name, value in gpu_host(tmp_path, *fake_gpus, **options).items():
            monkeypatch.setenv(name, value)

    yield have
    forget()


@pytest.fixture
def started(host, large_model, tmp_path, monkeypatch):
    """Each node's role, devices and share of its GPUs' memory."""
    monkeypatch.setattr("model_engine.weights.file_digest", lambda *_: "")  # which would read all those zeros

    def start(size, fake_gpus, counts=None, per_role=RoleParallelSettings(), max_model_len=None, **settings):  # noqa: B008
        host(*fake_gpus)
        model = ModelSettings(str(large_model(size)), max_model_len=max_model_len, cache_dir=tmp_path)
        node, counts = fit_to_gpus(Checkpoint(model), NodeSettings(**settings), per_role, counts or {})
        replicas = ReplicaPlacer(node, per_role).add_replicas([], counts)
        return ", ".join(
            f"{replica.role} {'+'.join(replica.devices)} {share.gpu_memory_utilization:g}"
            for replica, share in zip(replicas, divide_memory(replicas, replicas, []), strict=True)
        )

    return start


@pytest.mark.parametrize(
    ("size", "fake_gpus", "given", "expected"),
    [
        ("7B", [fake_gpu(24)], {}, "unified cuda:0 0.9"),
        ("32B", [H100], {}, "unified cuda:0 0.9"),
        ("7B", [H100], {}, "prefill cuda:0 0.45, decode cuda:0 0.45"),
        ("7B", [fake_gpu(24)] * 2, {}, "prefill cuda:0 0.9, decode cuda:1 0.9"),
        ("7B", [fake_gpu(17.5)] * 2, {}, "prefill cuda:0 0.9, decode cuda:1 0.9"),
        ("7B", [fake_gpu(35)], {}, "unified cuda:0 0.9"),  # two would start, with pools of a few thousand tokens
        ("7B", [fake_gpu(37)], {}, "prefill cuda:0 0.45, decode cuda:0 0.45"),
        ("7B", [fake_gpu(37)], {"max_model_len": 32768}, "unified cuda:0 0.9"),
        ("7B", [H100], {"kv_tokens": 600_000}, "unified cuda:0 0.9"),
        ("7B", [fake_gpu(48)], {"kernels": KernelBackendName.REFERENCE}, "unified cuda:0 0.9"),
        ("7B", [fake_gpu(8), H100], {}, "prefill cuda:1 0.45, decode cuda:1 0.45"),
        ("7B", [fake_gpu(24, 20), NO_KERNEL, fake_gpu(24)], {}, "unified cuda:2 0.9"),
        ("1.5B", [fake_gpu(24, 6)], {}, "prefill cuda:0 0.375, decode cuda:0 0.375"),
        ("7B", [fake_gpu(24)] * 2, {"device": "cuda:1"}, "unified cuda:1 0.9"),
        ("7B", [fake_gpu(24)], {"devices": "cuda:0,cpu"}, "prefill cuda:0 0.9, decode cpu 0.9"),
        ("7B", [fake_gpu(24)], {"counts": {"prefill": 1, "decode": 1}}, "prefill cuda:0 0.45, decode cuda:0 0.45"),
        ("32B", [fake_gpu(32)], {"quantization": Quantization.INT4}, "unified cuda:0 0.9"),
        ("32B", [fake_gpu(48)] * 2, {"tp": 2}, "unified cuda:0+cuda:1 0.9"),
        ("7B", [fake_gpu(24)] * 2, {"counts": {"unified": 2}}, "unified cuda:0 0.9, unified cuda:1 0.9"),
    ],
)
def test_serve_starts_the_layout_that_fits(size, fake_gpus, given, expected, started):
    assert started(size, fake_gpus, **given) == expected


@pytest.mark.parametrize(
    ("size", "fake_gpus", "given", "remedies"),
    [
        ("32B", [fake_gpu(24)] * 4, {}, ["give --unified 1 --tp 4"]),
        ("32B", [fake_gpu(24)], {}, []),
        (
            "7B",
            [fake_gpu(17.5)],
            {"counts": {"prefill": 1, "decode": 1}},
            ["give --unified 1", "give --gpu-memory-utilization 0.97"],
        ),
        (
            "7B",
            [fake_gpu(24)],
            {"per_role": RoleParallelSettings(prefill_pp=2)},
            ["give --unified 1 without --prefill-pp"],
        ),
        ("7B", [fake_gpu(8), fake_gpu(24)], {"device": "cuda:0"}, ["give --unified 1 without --device or --devices"]),
        ("7B", [fake_gpu(24, 12)], {}, ["stop the other programs on the GPU"]),
        ("7B", [fake_gpu(24)], {"kv_tokens": 10**6}, ["lower --kv-tokens"]),
        ("7B", [fake_gpu(24)], {"dtype": Dtype.FLOAT32}, ["give --dtype bfloat16"]),
        ("7B", [fake_gpu(16)], {}, ["give --gpu-memory-utilization 0.97"]),
    ],
)
def test_where_nothing_fits_only_what_would_help_is_advised(size, fake_gpus, given, remedies, started):
    with pytest.raises(SetupError, match=r"Too little GPU memory .* take \d+\.\d GB") as refusal:
        started(size, fake_gpus, **given)
    *specific, gguf, cpu = str(refusal.value).partition("; ")[2].split(", or ")
    assert (specific, "llama-cpp" in gguf, cpu) == (remedies, True, "give --device cpu.")


@pytest.mark.parametrize("name", FAMILIES)
def test_the_launcher_counts_the_bytes_that_a_node_will(name, family, cache_dir):
    backend_of = pytest.importorskip("model_engine.backends.cuda.backend").CudaBackend
    checkpoint = Checkpoint(ModelSettings(str(family(name)), cache_dir=cache_dir))
    for shard, quantization in ((ShardLayout(), Quantization.NONE), (ShardLayout(2, 2, 2), Quantization.INT8)):
        weights = WeightLoader(checkpoint, Dtype.AUTO, quantization)
        backend = backend_of(weights, NodeSettings(), "cpu", cache_dir)
        scope = WeightScope(backend, weights.names, Communicator(shard))
        model = model_family(checkpoint).build(checkpoint.config, scope, checkpoint.max_model_len)
        assert gpu_footprint(checkpoint, weights, shard, in_float32=False)[:2] == (backend.weight_bytes, model.state)


def test_the_nodes_of_a_real_launcher_get_their_gpus_and_it_says_so(deployment, tmp_path):
    variables = gpu_host(tmp_path, fake_gpu(8), NO_KERNEL, fake_gpu(8))
    launcher = deployment.run("serve", deployment.model, "--port=0", env=os.environ | variables)

    def nodes():
        lines = (child.cmdline() for child in psutil.Process(launcher.pid).children())
        return {line[4]: line for line in lines if line[4:5] in (["prefill"], ["decode"])}

    eventually(lambda: "starting a master" in launcher.log or launcher.poll() is not None)
    assert "the layout is prefill on cuda:0, decode on cuda:2; no GPU is shared" in launcher.log
    assert "cuda:1 says CUDA error: no kernel image" in launcher.log
    eventually(lambda: len(nodes()) == 2)
    assert {"--devices=cuda:2", "--gpu-memory-utilization=0.9"} < set(nodes()["decode"])


@pytest.mark.slow
def test_serve_takes_the_cpu_where_torch_cannot_use_the_gpu_and_warns_once(deployment, tmp_path):
    log = deployment.serve(env=os.environ | gpu_host(tmp_path, NO_KERNEL)).processes[0].log
    assert log.count("takes the CPU: cuda:0 says CUDA error: no kernel image") == 1
    assert [node["numerics"][:4] for node in deployment.nodes()] == ["cpu/"] * 2


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"built_for": None}, "torch 2.11.0 was built without CUDA"),
        ({"driver": OLD_DRIVER}, "The NVIDIA driver on your system is too old (found version 11040)"),
    ],
)
def test_a_node_says_why_it_takes_the_cpu(fault, reason, host, caplog):
    host(fake_gpu(8), **fault)
    assert device_of(NodeSettings(), 0) == "cpu"
    assert caplog.messages[-1].endswith(f"--device auto takes the CPU: {reason}")


def test_ranks_take_only_the_gpus_that_torch_can_use(host):
    host(NO_KERNEL, fake_gpu(8), fake_gpu(8))
    assert [device_of(NodeSettings(tp=3), rank) for rank in range(3)] == ["cuda:1", "cuda:2", "cuda:1"]


def test_ranks_without_a_numbered_gpu_take_the_gpus_from_the_first(host):
    host(fake_gpu(8), fake_gpu(8))
    settings = NodeSettings(pp=6, devices="cpu,cuda")
    assert [device_of(settings, rank) for rank in range(6)] == ["cpu", "cuda:0", "cpu", "cuda:1", "cpu", "cuda:0"]


def test_a_gpu_that_is_full_is_no_reason_to_take_the_cpu(host):
    host(OUT_OF_MEMORY)
    with pytest.raises(SetupError, match=r"No GPU is free .*--device cpu"):
        device_of(NodeSettings(), 0)


def test_gpus_that_the_operator_hides_are_not_tried(host, monkeypatch, caplog):
    host(fake_gpu(8))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (device_of(NodeSettings(), 0), caplog.messages) == ("cpu", [])
