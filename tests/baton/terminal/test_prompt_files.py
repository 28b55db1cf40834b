import pytest

from baton.terminal.files import json_object
from baton.terminal.prompts import CliChatMessageBuilder, read_prompts
from baton_common.errors import SetupError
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
