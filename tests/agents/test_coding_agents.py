"""The real coding agents, set up as the manual says, each run two commands that a scripted model asks for.

`TEMPLATE` may name the file of another chat template, which writes calls as XML-like tags, such as Qwen3-Coder's.
"""

import json
import os
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from baton_common.settings import DEFAULT_MODEL
from tests.support import chat_formats
from tests.support.deployment import PATIENCE_S, Deployment
from tests.support.manual import client_setup

SCRIPTED = sys.executable, "-P", str(Path(__file__).parents[1] / "support/prompted.py")
LISTING = "{% for t in tools or [] %}{{ t.function | tojson }}\n{% endfor %}"
TEMPLATE = chat_formats.after_content(chat_formats.TAGS, listing=LISTING, opening="<think>\n")
QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
}
CODEX_QUIET = "-c analytics.enabled=false -c check_for_update_on_startup=false -c features.plugins=false"
# The arguments that run one task without a terminal, and the name and the argument of the tool that runs commands.
AGENTS = {
    "Claude Code": ("--allowedTools=Bash --print", "Bash", "command"),
    "Codex CLI": (f"exec {CODEX_QUIET} --skip-git-repo-check --sandbox workspace-write", "exec_command", "cmd"),
    "opencode": ("run", "bash", "command"),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory, cache_dir):
    """Random weights under a real tokenizer, so that the prompts have their real lengths."""
    folder, tokenizer = tmp_path_factory.mktemp("model"), AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    tokenizer.chat_template = (
        Path(os.environ["TEMPLATE"]).read_text()
        if "TEMPLATE" in os.environ
        else TEMPLATE.replace("</s>", tokenizer.eos_token)
    )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=131072, **sizes)
    LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    return folder


def script(tool, argument):
    def call(command):
        arguments = {argument: command, **({"description": "Work"} if argument == "command" else {})}
        parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items())
        return f"<tool_call>\n<function={tool}>\n{parameters}</function>\n</tool_call>"

    return [
        ("ZÜRICH-42", "The file says 42."),
        ("written-42", call("sed s/zürich/ZÜRICH/ answer.txt")),
        ("timeout", call("expr 6 \\* 7 | sed s/^/zürich-/ > answer.txt; sed s/zürich/written/ answer.txt")),
        ("", "A title"),
    ]


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_finishes_a_task_and_each_turn_comes_from_the_cache(agent, model, tmp_path):
    arguments, *tool = AGENTS[agent]
    home, project = tmp_path / "home", tmp_path / "project"
    with Deployment(model, tmp_path, api_key="your-key") as cluster:
        master = cluster.master("--served-model-name=local", "--api-key=your-key", "--log-format=json")
        scripted = os.environ | {"SCRIPT": json.dumps(script(*tool)), "TOKENIZER_FILE": str(model / "tokenizer.json")}
        for role in ("prefill", "decode"):
            cluster.run(role, model, f"--master={cluster.url}", "--threads=1", program=SCRIPTED, env=scripted)
        cluster.wait_for_nodes(2)

        files, commands = client_setup(agent, cluster.url)
        for folder in (home, project, *((home / name).parent for name in files)):
            folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (home / name).write_text(text)
        programs = [Path(shutil.which(name)).parent for name in ("codex", "node", "sed")]
        ended = subprocess.run(
            ["/bin/sh", "-c", f"{commands} {arguments} 'Write six times seven to answer.txt, and read it.'"],
            env={"HOME": str(home), "PATH": os.pathsep.join(map(str, programs)), **QUIET},
            cwd=project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        print(ended.stdout, ended.stderr)
        assert (ended.returncode, "The file says 42." in ended.stdout) == (0, True)
        assert (project / "answer.txt").read_text() == "zürich-42\n"

    requests = [line for line in map(json.loads, master.log.splitlines()) if "outcome" in line]
    assert {line["outcome"] for line in requests} == {"stop"}
    turns = [line for line in requests if line["prompt_tokens"] > 3000]  # a title is asked for without the tools
    shares = [later["cached_share"] * later["prompt_tokens"] / turn["prompt_tokens"] for turn, later in pairwise(turns)]
    print(agent, [turn["prompt_tokens"] for turn in turns], shares)
    assert (len(turns), min(shares) > 0.9) == (3, True)
