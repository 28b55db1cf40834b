"""A line of `vllm serve` gives Baton the same meaning, or is told what to change."""

import os
import shlex

import pytest
from typer.main import get_command

import baton
from baton.cli.main import app
from baton.cli.vllm_command_line import NOTES
from baton_common.errors import SetupError
from tests.support.deployment import Deployment, run_baton
from tests.support.saved_files import each_way_to_save

SERVE = get_command(app).commands["serve"]


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("BATON_", "VLLM_"))]:
        monkeypatch.delenv(name)


def parsed(line):
    return SERVE.make_context("serve", shlex.split(line))


def settings(line):
    """What typer makes of the line, where that is not the default."""
    defaults = parsed("").params
    return {name: value for name, value in parsed(line).params.items() if value != defaults[name]}


def notes(line):
    return parsed(line).meta[NOTES]


def refusal(line):
    with pytest.raises(SetupError) as caught:
        parsed(line)
    return str(caught.value)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--model m --dtype half", "m --dtype=float16"),
        ("--model=m --dtype=float --log-level DEBUG", "m --dtype=float32 --log-level=debug"),
        ("m --max_num_batched_tokens 16k --block-size=16", "m --chunk-tokens=16000 --page-size=16"),
        ("m --max_num_seqs=8 --trust_remote_code", "m --max-num-seqs=8 --trust-remote-code"),
        ("m --ssl-certfile a_b.pem --ssl-keyfile=c.d", "m --tls-cert=a_b.pem --tls-key=c.d"),
        ("m --no-enable-prefix-caching", "m --no-prefix-cache"),
        ("m --no-enable-prefix-caching --enable-prefix-caching", "m"),
        ("m --trust-remote-code --no-trust-remote-code", "m"),
        ("m -tp 2 -pp=3", "m --tp=2 --pp=3 --unified=1"),
        ("m --tensor-parallel 2 -dp 4", "m --tp=2 --unified=4"),
        ("m --tensor-parallel-size 2 --prefill 1 --decode 2", "m --tp=2 --prefill=1 --decode=2"),
        ("m -tp 2 --decode-tp 4", "m --tp=2 --decode-tp=4"),
        ("""m --allowed-origins '["http://a", "http://b"]'""", "m --allowed-origins=http://a,http://b"),
        ("""m -sc '{"method": "ngram", "num_speculative_tokens": 3}'""", "m --speculative=ngram"),
        ("m --speculative_config.method ngram --speculative-config.prompt_lookup_max=4", "m --speculative=ngram"),
        ("""m -sc '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'""", "m --speculative=mtp"),
        ("""m -sc '{"model": "small", "num_speculative_tokens": 3}'""", "m --speculative-model=small"),
        ("m --max-model-len -1 --kv-cache-dtype auto -q awq_marlin --generation-config auto", "m"),
        ("-O3 -cc.mode=3 --cudagraph-capture-sizes 1 2 4 --no-async-scheduling m", "m"),
    ],
)
def test_a_line_means_what_batons_own_spelling_does(theirs, ours):
    assert settings(theirs) == settings(ours)
    assert notes(ours) == []


@pytest.mark.parametrize(("text", "tokens"), [("8k", 8000), ("8K", 8192), ("32.3k", 32300), ("1M", 2**20), ("77", 77)])
def test_a_small_suffix_is_decimal_and_a_capital_one_binary(text, tokens):
    assert settings(f"--max-model-len {text}") == {"max_model_len": tokens}


def test_several_values_follow_one_flag_unless_the_last_is_the_model():
    lora = """--lora-modules a=x '{"name": "b", "path": "y"}'"""
    given = settings(f"m --served-model-name a b --api-key k1 k2 {lora}")
    assert given == {
        "model": "m",
        "served_model_name": ["a", "b"],
        "api_key": ["k1", "k2"],
        "lora_modules": ["a=x", "b=y"],
    }
    assert settings("--api-key k1 k2 --model m") == {"model": "m", "api_key": ["k1", "k2"]}
    assert settings("--api-key -k1 m") == {"model": "m", "api_key": ["-k1"]}


def test_only_vllms_spelling_changes_the_layout_and_a_variable_keeps_it(monkeypatch):
    assert settings("--tp 2") == {"tp": 2}
    assert "one unified node" in notes("-tp 2")[-1]
    monkeypatch.setenv("BATON_UNIFIED", "3")
    assert parsed("-tp 2").params["unified"] == 3
    assert refusal("-dp 2") == "-dp: remove it, since --unified chooses the nodes."


def test_what_follows_two_dashes_is_the_engines():
    line = "--model m --backend vllm"
    assert settings(f"{line} -- --rope_theta 5 -tp 8k")["backend_args"] == ["--rope_theta", "5", "-tp", "8k"]
    assert refusal(f"{line} --enforce-eager") == "--enforce-eager: move it behind --, from where it goes to vLLM."


def test_each_flag_that_is_dropped_or_renamed_is_named_and_no_key_is():
    said = notes(
        "m --enable-prefix-caching --tool-call-parser=hermes --enforce_eager --block-size 8 --api-key a s3cret"
    )
    assert [note.partition(":")[0] for note in said] == [
        "--enable-prefix-caching is not needed",
        "--tool-call-parser is not needed",
        "--enforce_eager is ignored",
        "--block-size is taken as --page-size 8",
    ]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("""--rope-scaling '{"rope_type": "yarn"}'""", '"rope_scaling" in its config.json'),
        ("--hf-overrides.rope_parameters.factor 4", "in its config.json"),
        ("--generation-config vllm", "generation_config.json"),
        ("--override-generation-config.temperature=0.5", "generation_config.json"),
        ("--default-chat-template-kwargs.enable_thinking false", "chat_template_kwargs in each request"),
        ("--load-format dummy", "remove it"),
        ("--kv-cache-dtype fp8", "--kv-cache-dtype int8"),
        ("--quantization fp8", "--quantization int8"),
        ("--ssl-cert-reqs 2", "have a proxy do this"),
        ("--hf-token s3cret", "set HF_TOKEN"),
        ("--enable-something-new s3cret", "no such flag; remove it"),
        ("--kv-token 5", "did you mean --kv-tokens?"),
        ("--tool-call-parser --api-key=s3cret", "--tool-call-parser: it needs a value"),
        ("--enforce-eager=false", "it takes no value"),
        ("--speculative-config {oops", "it is not JSON"),
        ("--lora-modules {}", '"name" and a "path"'),
        ("--allowed-origins [1]", "a JSON list of texts"),
        ("--port.number 5", "no key after a dot"),
        ("--model other", "Give the model once"),
        ("--config", "one YAML file"),
        ("--config missing.yaml", "No such file"),
    ],
)
def test_what_baton_cannot_honour_is_told_what_to_change(flags, advice):
    said = refusal(f"m {flags}")
    assert advice in said
    assert "s3cret" not in said


def test_a_step_beyond_the_memory_that_a_gpu_keeps_for_it_is_warned_of():
    assert ["on a GPU" in notes(f"--max-num-batched-tokens {size}")[0] for size in ("1K", "1025")] == [False, True]


def test_vllms_variable_for_the_key_is_not_taken_for_protection(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "k")
    assert "the API has no key" in notes("m")[0]
    assert notes("m --api-key k") == []


@each_way_to_save
def test_a_config_file_gives_flags_that_the_command_line_overrides(save, tmp_path):
    (file := tmp_path / "a.yaml").write_bytes(
        save(
            "model: é\nmax_model_len: 8K\nport: 1\napi-key: [a, 012]\nserved-model-name:\n- x\n- y\nrevision:\n"
            "enable-prefix-caching: false\ntrust-remote-code: false\nspeculative-config:\n  method: ngram\n"
        )
    )
    rest = "--max-model-len=8192 --served-model-name=x --served-model-name=y --no-prefix-cache --speculative=ngram"
    assert settings(f"--config {file}") == settings(f"é --port=1 --api-key=a --api-key=012 {rest}")
    assert settings(f"m --port 2 --api-key c --config={file}") == settings(f"m --port=2 --api-key=c {rest}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("port: 1\napi-key: s3cret: x", "not YAML at line 2"),
        ("--port 1", "as in `port: 8000`"),
        ("trust-remote-code: maybe", "give true or false"),
        ("rope-theta: 5", "rope-theta in "),
    ],
)
def test_a_config_file_that_cannot_be_used(text, cause, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    said = refusal(f"m --config {tmp_path}/a.yaml")
    assert cause in said
    assert "s3cret" not in said


def test_the_command_names_all_that_must_change_at_once_and_starts_nothing(tmp_path):
    result = run_baton("serve", tmp_path, "--port=0", "--uds", "a", "--enforce-eager", "--download-dir=b", "--\x1b[2J")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, line.startswith("baton: --uds: give --host")) == (1, True)
    assert ("--download-dir: set HF_HUB_CACHE" in line, "\x1b" in line) == (True, False)


@pytest.mark.slow
def test_a_model_cards_line_serves(tiny_model, cache_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_CACHE_DIR", str(cache_dir))
    flags = "-tp 2 --max-model-len 2k --served-model-name a b --dtype half --enable-auto-tool-choice --block-size 16"
    with Deployment(tiny_model, tmp_path) as deployment:
        log = deployment.serve(*flags.split()).processes[0].log
        listing = deployment.http.get("/v1/models").json()["data"]
        assert [(each["id"], each["max_model_len"]) for each in listing] == [("a", 2000), ("b", 2000)]
        assert [node["role"] for node in deployment.nodes()] == ["unified"]
        assert deployment.post("Hello", model="b").status_code == 200
    assert "--enable-auto-tool-choice is not needed" in log


@pytest.mark.slow
def test_the_python_api_takes_vllms_keywords(tiny_model, cache_dir):
    with baton.LLM(tiny_model, tensor_parallel_size=1, enable_prefix_caching=False, cache_dir=cache_dir) as llm:
        assert [llm.generate("a" * 200, max_tokens=1).cached_tokens for _ in range(2)] == [0, 0]
