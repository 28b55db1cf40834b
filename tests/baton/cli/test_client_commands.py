import json
import os
import pty
import signal
import subprocess

import pytest

import baton
from baton.terminal.text import sanitize
from tests.support.deployment import BATON, PATIENCE_S, eventually, free_port, run_baton
from tests.support.models import SCRIPT


def last_prompt_tokens(cluster):
    return cluster.http.get("/cluster/activity").json()["requests"][0]["prompt_tokens"]


def test_chat_keeps_its_history_until_it_is_told_to_forget(scripted):
    result = scripted.command("chat", "--system=Be brief", stdin="One!\n\nTwo\\\nlines!\n")
    assert (result.returncode, result.stdout) == (0, f"{SCRIPT}\n" * 2), result.stderr
    assert last_prompt_tokens(scripted) == 1 + len(
        f"<system>Be brief<user>One!<assistant>{SCRIPT}<user>Two\nlines!".encode()
    )
    assert scripted.command("chat", stdin="\ufeffOne!\r\n/new\r\nTwo!\r\n/exit\r\nThree!").stdout == result.stdout
    assert last_prompt_tokens(scripted) == 1 + len("<user>Two!")


@pytest.mark.slow
def test_chat_starts_its_own_cluster_and_forgets_the_oldest_turns_when_the_context_is_full(scripted_model):
    result = run_baton("chat", scripted_model, stdin="Hello there!\n" * 4, BATON_MAX_MODEL_LEN="100", BATON_THREADS="1")
    assert (result.returncode, result.stdout) == (0, f"{SCRIPT}\n" * 4), result.stderr


def test_in_a_terminal_ctrl_c_stops_an_answer_and_an_error_ends_only_its_turn(scripted):
    ours, theirs = pty.openpty()
    with (
        os.fdopen(ours, "r+b", buffering=0) as terminal,
        subprocess.Popen(
            [BATON, "chat", f"--url={scripted.url}"],
            **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as chat,
    ):

        def read_until(text):
            seen = b""
            while not seen.endswith(text):
                seen += terminal.read(1)
            return seen.decode()

        try:
            os.close(theirs)
            read_until(b">>> ")
            terminal.write(b"Endless\n")
            read_until(b".....")
            chat.send_signal(signal.SIGINT)
            read_until(b">>> ")
            terminal.write(b"~\n")
            assert "Generation failed" in read_until(b">>> ")
            terminal.write(b"Go!\n")
            assert SCRIPT in read_until(b">>> ")
            terminal.write(b"\x04")
            assert chat.wait(PATIENCE_S) == 0
        finally:
            chat.kill()
    scripted.wait_until_clean()


def test_a_models_text_cannot_steer_the_terminal():
    assert sanitize("a\x1b]0;title\x07\x9b2J\r\n\tb") == "a�]0;title��2J\n\tb"


def test_generate_takes_a_prompt_or_standard_input_and_says_when_it_was_cut_off(scripted):
    assert scripted.command("generate", "Go!").stdout == f"{SCRIPT}\n"
    assert scripted.command("generate", "Go!", PYTHONIOENCODING="ascii").stdout.startswith(r"\U0001f600")
    result = scripted.command("generate", "--max-tokens=4", stdin="Two\r\nlines!\r\n")
    assert (result.returncode, result.stdout, "cut off" in result.stderr) == (0, "😀\n", True)
    assert last_prompt_tokens(scripted) == 1 + len("Two\nlines!")


def test_generate_answers_a_file_in_order_and_goes_on_past_bad_lines(pair, tmp_path):
    lines = [
        {"prompt": "slow", "max_tokens": 300, "ignore_eos": True, "id": "a"},
        {"prompt": [10**6]},
        {"messages": [{"role": "user", "content": "Hi"}]},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join([*map(json.dumps, lines), "", "oops", '{"prompt": "last"}']))
    result = pair.command("generate", f"--input={tmp_path}/in.jsonl", "--seed=3", "--max-tokens=5")
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(each["line"], "error" in each) for each in records] == [(1, 0), (2, 1), (3, 0), (5, 1), (6, 0)]
    assert (result.returncode, records[0]["id"], records[0]["completion_tokens"]) == (1, "a", 300)
    *bad, summary = [line.split(": ")[1] for line in result.stderr.splitlines()]
    assert (sorted(bad), summary) == (["line 2", "line 5"], "2 of 5 lines failed.")  # each as soon as it fails
    assert records[-1]["text"] == baton.LLM(url=pair.url).generate("last", seed=3, max_tokens=5, temperature=0.7).text


def test_generate_follows_a_schema_for_each_line_of_standard_input(pair):
    result = pair.command("generate", "--input=-", "--chat", '--json-schema={"enum": [1, 2]}', stdin="a\nb\n")
    assert [json.loads(line)["text"].strip() in ("1", "2") for line in result.stdout.splitlines()] == [True, True]
    assert last_prompt_tokens(pair) == 1 + len("<user>a")


def test_another_model_than_the_servers_is_refused(pair):
    result = pair.command("generate", "Hi", "--model=other", "--decode=4")
    assert (result.returncode, "are ignored" in result.stderr, "not 'other'" in result.stderr) == (1, True, True)
    assert "not 'other'" in pair.command("status", "other").stderr


def test_status_shows_every_node_and_the_last_minute(pair):
    pair.complete("Hello")
    table, status = pair.command("status"), json.loads(pair.command("status", "--json").stdout)
    assert (table.returncode, status["problem"], status["model"]) == (0, None, pair.model)
    assert [node["id"] in table.stdout for node in status["nodes"]] == [True, True]
    assert status["last_minute"]["tokens"] >= 24
    assert "TTFT: p50" in table.stdout


def test_status_fails_when_the_cluster_cannot_serve(deployment):
    master = deployment.master("--served-model-name=[bold]x\x1b[2J")
    eventually(lambda: "waiting for nodes" in master.log)
    result = deployment.command("status")
    assert result.returncode == 1
    assert result.stdout.startswith(f"[bold]x�[2J at {deployment.url} is not ready. The cluster has no prefill node")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["status"], "Cannot reach"),
        (["chat"], "Cannot reach"),
        (["generate"], "no prompt in standard input"),
        (["generate", "a", "--input=b"], "not both"),
        (["generate", "a", "--output=b"], "answers to --input"),
        (["generate", "--input=missing.txt"], "No such file"),
        (["generate", "a", "--json-schema={oops"], "--json-schema: it is not JSON"),
        (["status", "--url=ftp://host"], "is not a URL"),
        (["bench", "--rate=0"], "--rate takes numbers above 0"),
        (["bench", "--rate=1", "--concurrency=2"], "does not go with"),
        (["bench", "--output=missing/out.json"], "Cannot write"),
    ],
)
def test_a_mistake_gets_one_sentence(arguments, complaint):
    result = run_baton(*arguments, BATON_URL=f"127.0.0.1:{free_port()}")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, line.startswith("baton: "), complaint in line) == (1, True, True), line
