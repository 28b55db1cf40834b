"""The README's examples, with a tiny model in the default one's place and a free port in that of 8000."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from baton_common.settings import DEFAULT_MODEL
from tests.support.deployment import PATIENCE_S, eventually
from tests.support.gguf_files import load_random_model, save_gguf
from tests.support.models import SCRIPT

README = (Path(__file__).parents[1] / "README.md").read_text()
(_, FROM_THE_SHELL, *ARRANGEMENTS) = re.findall(r"```sh\n(.*?)```", README, re.DOTALL)  # the first one installs


def adapted(example, cluster):
    return example.replace(DEFAULT_MODEL, cluster.model).replace("8000", str(cluster.port))


def environment(cluster):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return os.environ | {
        "PATH": path,
        "BATON_MODEL": cluster.model,
        "BATON_PORT": str(cluster.port),
        "BATON_THREADS": "1",
    }


def output_of(*command, cluster):
    options = {"cwd": cluster.folder, "env": environment(cluster), "timeout": PATIENCE_S}
    return subprocess.check_output([*command[:-1], adapted(command[-1], cluster)], text=True, **options)


def test_the_python_examples_answer(scripted):
    examples = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    answers = [output_of(sys.executable, "-c", each.replace("blue?", "blue!"), cluster=scripted) for each in examples]
    assert [answer.strip() for answer in answers] == [SCRIPT] * 2


def test_the_shell_examples_answer(pair):
    answer, *rest = output_of("bash", "-ec", FROM_THE_SHELL, cluster=pair).strip().splitlines()
    assert answer in ("true", "false")
    assert re.search(r"Goodput.*is ready", "".join(rest))


@pytest.mark.parametrize(
    ("example", "nodes"), list(zip(ARRANGEMENTS, (4, 2, 1), strict=True)), ids=["serve", "by hand", "llama.cpp"]
)
@pytest.mark.slow
def test_the_arrangements_serve(example, nodes, deployment):
    (deployment.folder / "my-llama").symlink_to(deployment.model)
    save_gguf(load_random_model(deployment.folder / "weights"), deployment.folder / "my-model.gguf")
    options = {"program": ["bash", "-c"], "cwd": deployment.folder, "env": environment(deployment)}
    shell = deployment.run(adapted(example, deployment) + "wait", **options)
    try:
        eventually(lambda: "curl" in shell.log)
        assert (len(deployment.nodes()), deployment.complete("Hello").finish_reason) == (nodes, "length")
    finally:
        os.killpg(shell.pid, signal.SIGKILL)
