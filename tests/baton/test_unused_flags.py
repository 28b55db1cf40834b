"""What an operator gives takes effect, or is refused."""

import logging
import os
from contextlib import suppress

import psutil
import pytest

from baton import unused_flags
from baton.launcher.placement.cluster_layout import ReplicaPlacer
from baton.launcher.settings import RoleParallelSettings
from baton_common.errors import SetupError
from baton_common.settings import ExternalEngineSettings, NodeSettings
from tests.support.deployment import Deployment, eventually, free_port, run_baton
from tests.support.gguf_files import load_random_model, save_gguf

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("line", "variables", "complaint"),
    [
        ("serve --unified=1 --prefill-tp=2", {}, "--prefill-tp would have no effect, since there is no prefill node"),
        ("chat", {"BATON_DECODE_PP": "2"}, "--decode-pp (BATON_DECODE_PP) would have no effect"),
        ("unified --devices=cpu --devices=meta", {}, "--devices would leave meta unused"),
        ("serve --config-server=127.0.0.1:1 --config-server=127.0.0.1:2", {}, "--config-server can be given only once"),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("serve --backend-url=127.0.0.1:1 --backend-url=127.0.0.1:2", {}, "--backend-url can be given only"),
                ("serve --ray-placement=spread", {}, "--ray-placement would have no effect"),
                ("serve", {"BATON_MASTER_CPUS": "0"}, "--master-cpus (BATON_MASTER_CPUS) would have no effect"),
                ("serve --tp-master-addr=127.0.0.1", {}, "--tp-master-addr would have no effect"),
                ("serve --allowed-backend-options=mirostat", {}, "--allowed-backend-options would have no effect"),
                *((f"{name} --revision=v2", {}, "--revision would have no") for name in ("serve", "master", "decode")),
                *((f"{name} --announce-url=127.0.0.1:1", {}, "--announce-url would") for name in ("serve", "master")),
                ("decode --gpu-memory-utilization=0.5", {}, "--gpu-memory-utilization would have no effect"),
                ("prefill", {"BATON_BACKEND": "vllm"}, "BATON_BACKEND would have no effect"),
                ("prefill", {"BATON_PREFILL_TP": "2"}, "BATON_PREFILL_TP would have no effect"),
            ]
        ),
    ],
)
def test_a_command_refuses_what_would_have_no_effect(line, variables, complaint, tiny_model):
    addresses = {"BATON_PORT": "0", "BATON_MASTER": f"127.0.0.1:{free_port()}"}
    result = run_baton(*line.split(), tiny_model, **addresses, **variables)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"baton: {complaint}")


@pytest.mark.parametrize("flag", ["--decode-tp=2", "--auto-balance", "--handoff=prefill-first"])
@slow
def test_another_engine_has_no_prefill_or_decode_flags(flag, tmp_path, cache_dir):
    file = save_gguf(load_random_model(tmp_path), tmp_path / "tiny.gguf")
    said = run_baton("serve", file, "--port=0", "--backend=llama-cpp", "--backend-program=false", flag).stderr
    assert f"baton: {flag.partition('=')[0]} would have no effect" in said


def check_node(backend, **given):
    node = NodeSettings(**given)
    backend = (
        ExternalEngineSettings("vllm", backend_url="h:1") if backend == "attached" else ExternalEngineSettings(backend)
    )
    unused_flags.check_node(node, backend, node.ranks)
    unused_flags.check_devices_are_used(node, backend)


@pytest.mark.parametrize(
    ("backend", "given"),
    [
        ("baton", {"device": "cpu", "devices": "cuda:0"}),
        ("baton", {"devices": "cuda:0,cuda:1,cuda:2", "tp": 2}),
        ("baton", {"device": "cuda:0,cuda:1"}),
        ("baton", {"kv_memory_fraction": 0.9, "device": "cuda"}),
        ("baton", {"numa": "0", "device": "cuda"}),
        ("baton", {"numa": "0,1"}),
        ("llama-cpp", {"numa": "0"}),
        ("llama-cpp", {"devices": "cuda:0,cpu"}),
        ("llama-cpp", {"kv_memory_fraction": 0.9}),
        ("llama-cpp", {"kv_transport": "nixl"}),
        ("llama-cpp", {"latent_tokens": 9}),
        ("vllm", {"devices": "cuda:0,cuda:1"}),
        ("vllm", {"tp_master_addr": "h", "tp": 2}),
        ("sglang", {"threads": 2}),
        ("attached", {"device": "cpu"}),
        ("attached", {"gpu_memory_utilization": 0.5}),
        ("attached", {"chunk_tokens": 9}),
    ],
)
def test_a_node_refuses_the_first_of_these(backend, given):
    with pytest.raises(SetupError, match=f"^--{next(iter(given)).replace('_', '-')} "):
        check_node(backend, **given)


@pytest.mark.parametrize(
    ("backend", "given"),
    [
        ("baton", {"device": "cuda", "devices": "cuda:1,cuda:2", "tp": 2, "tp_master_addr": "h"}),
        ("baton", {"devices": "cuda:0,cpu", "pp": 2, "kv_memory_fraction": 0.9, "gpu_memory_utilization": 0.5}),
        ("baton", {"kv_memory_fraction": 0.9, "gpu_memory_utilization": 0.5}),
        ("llama-cpp", {"devices": "cuda:0,cuda:1", "threads": 2, "advertise": "10.0.0.2:8100"}),
        ("baton", {"numa": "0,1", "tp": 2}),
        ("llama-cpp", {"numa": "off"}),
        ("vllm", {"device": "cpu", "kv_memory_fraction": 0.1}),
        ("attached", {"max_num_seqs": 4, "no_prefix_cache": True}),
    ],
)
def test_a_node_takes_these(backend, given):
    check_node(backend, **given)


@pytest.mark.parametrize(("device", "flag"), [("cpu", "--gpu-memory-utilization"), ("cuda:0", "--kv-memory-fraction")])
def test_the_memory_flag_of_a_device_that_auto_did_not_take_is_named(device, flag, caplog):
    with caplog.at_level(logging.WARNING):
        unused_flags.note_memory_flag(NodeSettings(kv_memory_fraction=0.9, gpu_memory_utilization=0.5), [device])
    assert [message.split()[0] for message in caplog.messages] == [flag]


@pytest.mark.parametrize(("nodes", "assigned"), [(1, ["cuda:0,cuda:1"]), (2, ["cuda:0", "cuda:1"])])
def test_llama_cpp_gets_all_the_gpus_that_are_named(nodes, assigned):
    layout = ReplicaPlacer(
        NodeSettings(devices="cuda:0,cuda:1"), RoleParallelSettings(), ExternalEngineSettings("llama-cpp")
    )
    assert [replica.settings.devices for replica in layout.add_replicas([], {"unified": nodes})] == assigned


def test_a_llama_cpp_node_keeps_to_its_cores(tmp_path, cache_dir):
    with Deployment(save_gguf(load_random_model(tmp_path), tmp_path / "tiny.gguf"), tmp_path) as deployment:
        node = deployment.run(
            "unified", deployment.model, f"--master={deployment.url}", "--n-gpu-layers=0", "--cores=1"
        )

        def engine_commands():
            assert node.poll() is None, node.log
            with suppress(psutil.NoSuchProcess):  # it also asks the program for its devices
                return [line for child in psutil.Process(node.pid).children() if "--port" in (line := child.cmdline())]

        assert " --threads 1 " in " ".join(eventually(engine_commands)[0])


@pytest.mark.slow
def test_lists_add_up_and_a_misspelt_variable_is_named_once(deployment):
    origins = "https://a.example", "https://b.example", "https://c.example"
    flags = f"--allowed-origins={origins[0]},{origins[1]}", f"--allowed-origins={origins[2]}"
    variables = {"BATON_KV_TOKEN": "640", "BATON_URL": deployment.url}  # the latter is another command's
    log = deployment.serve("--unified=1", *flags, env=os.environ | variables).processes[0].log
    for origin in origins:
        reply = deployment.http.get("/v1/models", headers={"Origin": origin})
        assert reply.headers["Access-Control-Allow-Origin"] == origin
    assert [line for line in log.splitlines() if "ignored" in line] == [
        "baton: BATON_KV_TOKEN is ignored, since no command has such a flag; did you mean BATON_KV_TOKENS?"
    ]
