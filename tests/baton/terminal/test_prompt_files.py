import json

import pytest

from baton.terminal.files import json_object
from baton.terminal.prompts import CliChatMessageBuilder, read_prompts
from baton_common.errors import SetupError
from pd_master.api.dialects.chat import ChatRequest
from pd_master.api.dialects.completions import CompletionRequest
from tests.support.saved_files import each_way_to_save

PROMPTS = ["Grüße 😀", "  a\u2028b\x0cc ", "{not json"]


def read(file, data):
    file.write_bytes(data)
    return read_prompts(file, CliChatMessageBuilder(as_chat=False, system=None), {"seed": 1})


@each_way_to_save
def test_a_file_gives_the_same_however_it_was_saved(save, tmp_path):
    assert [line.prompt for line in read(tmp_path / "a.txt", save("\n".join(PROMPTS) + "\n"))] == PROMPTS
    lines = read(tmp_path / "a", save('{"prompt": "é", "seed": 2}\n{"prompt": [1]}\n'))
    assert [(line.prompt, line.options) for line in lines] == [("é", {"seed": 2}), ([1], {"seed": 1})]
    (tmp_path / "schema").write_bytes(save('{\n"const": "é"}\n'))
    assert json_object(str(tmp_path / "schema"), "") == {"const": "é"}


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"prompt": "a"', "not JSON"),
        (b'{"prompt": "a", "top_p": NaN}', "NaN"),
        (b"[" * 100_000, "nested too deeply"),
        (b'"a"', "not a JSON object"),
        (b'{"text": "a"}', 'either "prompt" or "messages"'),
        (b'{"messages": "a"}', "list of objects"),
        (b'{"prompt": 5}', "a text or a list"),
        (b'{"prompt": "a", "max_token": 1}', "no option 'max_token'"),
        ('{"prompt": "é"}'.encode("cp1252"), "save the file as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_has_its_number_and_its_cause_and_the_next_is_read(bad, cause, tmp_path):
    _, second, third = read(tmp_path / "a.jsonl", b'{"prompt": "a"}\n\n' + bad + b'\n{"prompt": "b"}')
    assert (second.labels, third.labels, third.prompt, third.problem) == ({"line": 3}, {"line": 4}, "b", None)
    assert cause in second.problem


@pytest.mark.parametrize(
    ("data", "cause"), [(b" \n", "no prompt"), (b'[{"prompt": "a"}]', "no array"), (b'{\n"prompt": "a"}', "each line")]
)
def test_a_file_that_is_no_list_of_prompts(data, cause, tmp_path):
    with pytest.raises(SetupError, match=cause):
        read(tmp_path / "a.json", data)


def test_a_null_is_as_if_absent(tmp_path):
    (line,) = read(tmp_path / "a.jsonl", b'{"id": null, "prompt": "a", "messages": null, "seed": null, "note": null}')
    assert (line.labels, line.prompt, line.options, line.problem) == ({"line": 1}, "a", {"seed": 1}, None)


def test_a_tables_rows_are_not_taken_for_prompts(tmp_path):
    with pytest.raises(SetupError, match="it is a table"):
        read(tmp_path / "a.CSV", b'id,prompt\n1,"One, two"\n')


def test_no_file_is_taken_for_what_it_is_not(tmp_path):
    with pytest.raises(SetupError, match="save the file as UTF-8"):
        read(tmp_path / "a.txt", "你好\nHello\n".encode("utf-16-le"))
    lines = read(tmp_path / "a.txt", b'oops\n{"prompt": "a"}\n{ "prompt": "b"}')
    assert [(line.prompt, bool(line.problem)) for line in lines] == [("", True), ("a", False), ("b", False)]


def test_no_field_of_the_api_is_taken_for_a_misspelled_option(tmp_path):
    names = (ChatRequest.model_fields | CompletionRequest.model_fields).keys() - {"prompt", "messages"}
    lines = read(tmp_path / "a.jsonl", "\n".join(json.dumps({"prompt": "a", name: 1}) for name in names).encode())
    assert {line.problem for line in lines} == {None}


def test_a_line_takes_any_field_of_the_api_in_place_of_a_flag_and_keeps_its_ids(pair):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]
    lines = [
        {"custom_id": "a", "id": 7, "prompt": "a", "n": 2, "logprobs": 1, "regex": "x{50}", "max_new_tokens": 3},
        {"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "tool_choice": "required", "max_tokens": 300},
        {"prompt": "a", "label": "mine", "stream": True},
        {"prompt": "a", "model": "other"},
    ]
    flags = "--input=-", "--max-tokens=2", "--seed=1", '--json-schema={"enum": [1]}'
    result = pair.command("generate", *flags, stdin="\n".join(map(json.dumps, lines)))
    several, call, labelled, other = map(json.loads, result.stdout.splitlines())
    assert (several["custom_id"], several["id"], several["text"], several["completion_tokens"]) == ("a", 7, "xxx", 6)
    assert [choice["logprobs"]["tokens"] for choice in several["choices"]] == [["x"] * 3] * 2
    assert call["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "f"
    assert (labelled["finish_reason"] in ("stop", "length"), "not 'other'" in other["error"]) == (True, True)
    assert "line 3: the server ignores label" in result.stderr
