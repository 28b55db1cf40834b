"""The file of `baton generate --output`, as a later run finds it."""

import json
from contextlib import closing

import pytest

from baton.terminal.output_file import ResultFileWriter
from baton.terminal.prompts import PromptFileLine
from baton_common.errors import SetupError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "answers.jsonl"


def lines_of(prompts, **options):
    return [PromptFileLine({"line": number}, prompt, options) for number, prompt in enumerate(prompts, 1)]


def run(path, prompts, only=None, model="m", **options):
    """Answers the lines that are left, or those of them in `only`, last first. Returns the numbers of all left."""
    with closing(ResultFileWriter(path, lines_of(prompts, **options))) as output:
        left = output.begin(model)
        for line in reversed(left):
            if only is None or line.number in only:
                output.add(line, {"text": f"{line.prompt}{line.number}"})
    return [line.number for line in left]


def texts(path):
    return [(record["line"], record["text"]) for record in map(json.loads, path.read_text().splitlines())]


def test_a_file_of_version_1_is_resumed(path):
    path.write_text('{"version": 1, "line": 2, "text": "kept", "model": "m", "request_hash": "eb21c22c7605c51f"}\n')
    assert run(path, "ab", temperature=0.7, seed=None) == [1]
    assert texts(path) == [(1, "a1"), (2, "kept")]


def test_a_file_that_was_cut_at_any_byte_loses_only_the_torn_answer(path):
    run(path, "ab")
    whole = path.read_bytes()
    for size in range(whole.index(b"\n") - 2, len(whole)):
        path.write_bytes(kept := whole[:size])
        assert run(path, "ab") == [1, 2][kept.count(b"}") :]
        assert path.read_bytes() == whole
    path.write_bytes(whole[:-20] + bytes(20))
    assert run(path, "ab") == [2]


def test_an_answer_after_a_torn_line_is_readable_before_the_run_ends(path):
    path.write_bytes(b'{"version": 1, "li')
    with closing(ResultFileWriter(path, lines_of("a"))) as output:
        output.add(*output.begin("m"), {"text": "x"})
        assert texts(path) == [(1, "x")]


def test_answers_follow_their_prompts_when_lines_are_added_or_moved(path):
    run(path, "abaa", only={2, 3})
    assert run(path, "abaa", only=()) == [1, 4]
    assert run(path, "bcda") == [2, 3]
    assert texts(path) == [(1, "b2"), (2, "c2"), (3, "d3"), (4, "a3")]


def test_a_line_that_failed_is_asked_again_and_may_be_mended(path):
    with closing(ResultFileWriter(path, lines_of("ab"))) as output:
        for line in output.begin("m"):
            output.add(line, {"error": "No."})
    assert run(path, "ac") == [1, 2]
    assert texts(path) == [(1, "a1"), (2, "c2")]


@pytest.mark.parametrize(
    ("prompts", "change", "cause"),
    [
        ("ac", {}, "Line 2 of .* no longer asked"),
        ("b", {}, "Line 1 of .* no longer asked"),
        ("ab", {"seed": 1}, "flags have changed"),
        ("ab", {"model": "other"}, "answers of m, and this is other"),
    ],
)
def test_answers_to_something_else_are_neither_used_nor_lost(prompts, change, cause, path):
    run(path, "ab")
    before = path.read_bytes()
    with pytest.raises(SetupError, match=cause):
        run(path, prompts, **change)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"My notes, with no last newline", "not a record"),
        (b'{"prompt": "a"}\n', "not a record"),
        (b'{"version": 1, "name": "a package"}', "not a record"),
        (b'{"line": 1, "text": "from standard output"}\n', "not a record"),
        (b'{"version": 1, "line": 1, "te\n\n', "not a record"),
        (b"\x89PNG\r\n", "not a record"),
        (b'{"version": 2, "request_hash": ""}\n', "format version 2"),
    ],
)
def test_a_file_that_is_not_ours_is_left_alone(data, cause, path):
    path.write_bytes(data)
    with pytest.raises(SetupError, match=cause):
        run(path, "a")
    assert path.read_bytes() == data


def test_a_file_that_an_editor_has_saved_again_is_resumed(path):
    run(path, "abc", only={1, 2})
    path.write_bytes(path.read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert run(path, "abc") == [3]


def test_a_second_run_is_refused_before_and_after_the_first_has_begun(path):
    with closing(ResultFileWriter(path, lines_of("a"))) as first:
        with pytest.raises(SetupError, match="Another run"):
            run(path, "a")
        first.begin("m")
        with pytest.raises(SetupError, match="Another run"):
            run(path, "a")
    assert run(path, "a") == [1]


def test_a_link_and_the_files_mode_are_kept_and_nothing_is_left_beside_it(path, tmp_path):
    (target := tmp_path / "target").touch()
    target.chmod(0o640)
    path.symlink_to(target)
    run(path, "a")
    assert (path.is_symlink(), target.stat().st_mode & 0o777, texts(target)) == (True, 0o640, [(1, "a1")])
    assert set(tmp_path.iterdir()) == {path, target}


def test_a_place_that_can_hold_no_answers_is_named(tmp_path):
    with pytest.raises(SetupError, match="regular file"):
        run(tmp_path, "a")
    with pytest.raises(SetupError, match=r"Cannot write .*No such file"):
        run(tmp_path / "missing" / "a", "a")
