import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from shutil import copytree

import psutil
import pytest
from typer.main import get_command
from typer.testing import CliRunner

from baton.cli.main import app
from tests.support.deployment import PATIENCE_S, Deployment, eventually, has_ended, run_baton
from tests.support.hub import NAME, Hub
from tests.support.models import random_prompt, save_random_model


@pytest.fixture
def hub(tiny_model, tmp_path):
    with Hub(tiny_model, tmp_path / "hub") as hub:
        yield hub


def refusal(*arguments, **environment):
    """What a command that cannot start says, apart from its log of progress."""
    result = run_baton(*arguments, **environment)
    assert result.returncode == 1, result.stderr
    (line,) = (line for line in result.stderr.splitlines() if " INFO " not in line)
    assert line.startswith("baton: ")
    assert line.endswith(".")
    return line


def edited(model, folder, **changes):
    config = copytree(model, folder / "edited") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return config.parent


def test_serve_runs_three_processes_and_prints_a_curl_line_that_works(pair):
    launcher = pair.processes[0]
    children = {child.pid for child in psutil.Process(launcher.pid).children()}
    assert len(children) == 3
    assert {node["pid"] for node in pair.nodes()} < children
    assert f" at {pair.url}\n" in launcher.log
    (curl,) = (line for line in launcher.log.splitlines() if line.strip().startswith("curl"))
    assert json.loads(subprocess.check_output(curl, shell=True))["choices"][0]["message"]["role"] == "assistant"


def test_serve_divides_the_memory_among_its_nodes(pair):
    for node in pair.nodes():
        assert "--kv-memory-fraction=0.25" in psutil.Process(node["pid"]).cmdline()


def test_no_process_of_a_cpu_cluster_loads_torch(pair):
    launcher = psutil.Process(pair.processes[0].pid)
    for process in (launcher, *launcher.children()):
        assert not [mapping.path for mapping in process.memory_maps() if "libtorch" in mapping.path]


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "baton", "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--kv-tokens" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numba", "fastapi", "aiohttp"}


@pytest.mark.parametrize("command", ["", *get_command(app).commands])
def test_help_shows_no_python_type_for_a_flag(command):
    result = CliRunner().invoke(app, [*command.split(), "--help"])
    assert (result.exit_code, "--help" in result.output) == (0, True)
    assert not [text for text in ("<bool>", " range>", "<list[", "<path>") if text in result.output]
    assert not re.search("─ [A-Z][a-z]+[A-Z]", result.output), "a panel's title is a class name"


@pytest.mark.slow
def test_flags_come_from_the_environment_and_a_users_own_common_py_shadows_nothing(deployment, tmp_path):
    (tmp_path / "common.py").write_text("raise SystemExit('the wrong common')")
    variables = {"BATON_PREFILL": "2", "BATON_DECODE": "2", "BATON_KV_TOKENS": "640", "BATON_PAGE_SIZE": "1"}
    deployment.serve("--page-size=10", "--served-model-name=-mine", cwd=tmp_path, env=os.environ | variables)
    roles = sorted((node["role"], node["pages"]["total"]) for node in deployment.nodes())
    assert roles == [("decode", 64)] * 2 + [("prefill", 64)] * 2
    assert deployment.post("Hello", model="-mine").status_code == 200


@pytest.mark.slow
def test_a_model_without_a_chat_template_says_so_and_gets_a_curl_line_for_completions(tiny_model, tmp_path):
    (copytree(tiny_model, tmp_path / "a model") / "chat_template.jinja").unlink()
    with Deployment(tmp_path / "a model", tmp_path) as deployment:
        assert "/v1/completions" in deployment.serve("--unified=1").processes[0].log
        reply = deployment.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}]})
        assert reply.status_code == 400
        assert "no chat template" in reply.json()["error"]["message"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)
@pytest.mark.slow
def test_nothing_outlives_serve_even_in_mid_transfer(ending, deployment):
    files = set(Path("/dev/shm").iterdir())
    launcher = deployment.serve("--chunk-tokens=1", "--shutdown-timeout=1").processes[0]
    children, prefill = psutil.Process(launcher.pid).children(), psutil.Process(deployment.nodes("prefill")[0]["pid"])
    with deployment.connect(random_prompt(30000), stream=True) as connection, connection.makefile("rb") as reply:
        descriptors = Path(f"/proc/{prefill.pid}/fd")
        eventually(lambda: any("memfd:baton" in os.path.realpath(link) for link in descriptors.iterdir()))
        os.killpg(launcher.pid, ending)
        assert launcher.wait(PATIENCE_S) == (-ending if ending == signal.SIGKILL else 0)
        eventually(lambda: all(map(has_ended, children)))
        assert (b"shutting_down" in reply.read()) == (ending != signal.SIGKILL)
    assert set(Path("/dev/shm").iterdir()) <= files


def test_ctrl_c_during_start_up_leaves_nothing(deployment):
    launcher = deployment.run("serve", deployment.model, "--port=0")
    eventually(lambda: len(psutil.Process(launcher.pid).children()) == 3)
    children = psutil.Process(launcher.pid).children()
    os.killpg(launcher.pid, signal.SIGINT)
    assert launcher.wait(PATIENCE_S) == 0
    assert all(map(has_ended, children))


def test_ctrl_c_just_as_a_node_is_started_leaves_nothing(tiny_model, tmp_path):
    script = f"""
import signal, subprocess, sys
from baton.cli.main import main
start = subprocess.Popen.__init__
def interrupted(self, arguments, **options):
    start(self, arguments, **options)
    if "decode" in arguments:
        print(self.pid, flush=True)
        self.send_signal(signal.SIGSTOP)  # so that it cannot notice by itself that its launcher has gone
        signal.raise_signal(signal.SIGINT)
subprocess.Popen.__init__ = interrupted
sys.argv[1:] = "serve", {str(tiny_model)!r}, "--port=0"
main()
"""
    with (tmp_path / "pid").open("w") as out:
        subprocess.run([sys.executable, "-c", script], stdout=out, check=True, timeout=PATIENCE_S)
    if is_left := psutil.pid_exists(pid := int((tmp_path / "pid").read_text())):
        os.kill(pid, signal.SIGKILL)
    assert not is_left


def test_ctrl_c_stops_a_download(hub, deployment):
    hub.stall_on = "model.safetensors"
    launcher = deployment.run("serve", NAME, "--port=0", env=os.environ | hub.environment)
    eventually(hub.stalling.is_set)
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(PATIENCE_S) == 0


@pytest.mark.slow
def test_a_downloaded_model_starts_while_the_hub_hangs(hub, unified, tmp_path):
    for hub.stall_on in (None, "/"):
        with Deployment(NAME, tmp_path) as deployment:
            deployment.serve("--unified=1", env=os.environ | hub.environment)
            assert deployment.complete("Hello") == unified.complete("Hello")
    assert hub.stalling.is_set()


def test_ctrl_c_ends_a_master_and_a_node_quietly(deployment):
    processes = deployment.master(), deployment.node("unified")
    eventually(lambda: "curl" in processes[0].log and "joined the master" in processes[1].log)
    with socket.create_connection(("127.0.0.1", deployment.port)) as unfinished:
        unfinished.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        eventually(lambda: deployment.metric("requests_total"))
        for process in processes:
            process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE_S) == 130


@pytest.mark.parametrize(
    "arguments", [["master", "--host=0.0.0.0"], ["config-server", "--host=0.0.0.0"], ["decode", "--kv-listen=0.0.0.0"]]
)
def test_no_cluster_port_opens_beyond_loopback_without_a_token(arguments, tiny_model):
    assert "give --cluster-token, or --insecure" in refusal(*arguments, BATON_MODEL=str(tiny_model))


@pytest.mark.parametrize(
    ("arguments", "variables", "complaint"),
    [
        (["serve", "--api-key="], {}, "not empty"),
        (["config-server"], {"BATON_CLUSTER_TOKEN": ""}, "not empty"),
        (["config-server", "--port=0", "--tls-key=key.pem"], {}, "needs --tls-cert"),
        (["config-server", "--port=0", f"--tls-cert={__file__}"], {}, "must be a certificate"),
        (["drain", "node", "--tls-ca=missing.pem"], {}, "Cannot read certificates"),
        (["drain", "node", "--url=ftp://host"], {}, "--url takes a URL"),
    ],
)
def test_security_flags_that_cannot_work(arguments, variables, complaint):
    assert complaint in refusal(*arguments, **variables)


@pytest.mark.parametrize("command", ["serve", "master"])
def test_a_busy_port(command, tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is in use" in refusal(command, tiny_model, f"--port={port}")


@pytest.mark.slow
def test_an_unknown_model(hub, tmp_path):
    assert "no folder nobody/nothing" in refusal("serve", "nobody/nothing", "--port=0", **hub.environment)
    assert "no folder" in refusal("unified", tmp_path / "missing")
    assert "no config.json" in refusal("master", tmp_path, "--port=0")


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model_type": "bloom"}, "the architecture 'bloom', which Baton has no file for, and it cannot run"),
        ({"hidden_act": "mish"}, "hidden_act=mish"),
        ({"intermediate_size": 101}, "the config implies (101, 72)"),
        ({"num_hidden_layers": 4}, "no tensor layers.3"),
    ],
)
@pytest.mark.slow
def test_a_model_that_cannot_run(changes, complaint, tiny_model, tmp_path):
    assert complaint in refusal("serve", edited(tiny_model, tmp_path, **changes), "--port=0")


def test_a_broken_chat_template(tiny_model, tmp_path):
    (edited(tiny_model, tmp_path) / "chat_template.jinja").write_text("{% for")
    assert "chat template is broken" in refusal("master", tmp_path / "edited", "--port=0")


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--chat-template=missing.jinja", "Cannot read --chat-template missing.jinja"),
        ("--chat-template={% if", "chat template is broken"),
        ("--allowed-origins=example.com", "such as https://example.com"),
    ],
)
@pytest.mark.slow
def test_a_master_flag_that_cannot_work(flag, complaint, tiny_model):
    assert complaint in refusal("master", tiny_model, "--port=0", flag)


@pytest.mark.slow
def test_a_config_that_does_not_fit_its_weights_or_its_tokenizer_is_warned_of(tmp_path, cache_dir):
    model = edited(save_random_model(tmp_path / "model", vocab_size=200), tmp_path, num_hidden_layers=2)
    with Deployment(model, tmp_path) as deployment:
        log = deployment.serve("--unified=1").processes[0].log
    assert "leaves 9 tensors unused" in log
    assert "the tokenizer has 258 tokens and the model only 200" in log


@pytest.mark.slow
def test_a_download_that_was_cut_short(tiny_model, tmp_path):
    os.truncate(edited(tiny_model, tmp_path) / "model.safetensors", 100_000)
    assert "Cannot read" in refusal("serve", tmp_path / "edited", "--port=0")


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        (f"--kv-tokens={10**12}", "Too little memory"),
        ("--prefill=1", "needs both --prefill and --decode"),
        ("--max-model-len=99999", "has a context of 32768"),
        ("--advertise=host:port", "--advertise takes HOST or HOST:PORT"),
        ("--advertise=0.0.0.0", "Other nodes cannot dial 0.0.0.0"),
        ("--cache-dir=/dev/null/cache", "try another --cache-dir"),
    ],
)
@pytest.mark.slow
def test_settings_that_cannot_work(flag, complaint, tiny_model):
    assert complaint in refusal("serve", tiny_model, "--port=0", flag)
