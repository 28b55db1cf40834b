from itertools import pairwise
from statistics import fmean, stdev

import pytest

from baton.bench.settings import BenchLoadSettings
from baton.bench.workload import PROMPT_FORMS
from baton_common.errors import SetupError
from tests.support.saved_files import each_way_to_save

AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2024-01-31 23:59:59.5000000,400,40
2024-02-01 00:00:03.5000000,3,5
2024-02-01 00:00:00.5000000,1200,1
"""
MOONCAKE = """{"timestamp": 500, "input_length": 400, "output_length": 40, "hash_ids": [0]}
{"timestamp": 1500, "input_length": 1200, "output_length": 1, "hash_ids": [0, 1, 2]}
{"timestamp": 4500, "input_length": 3, "output_length": 5, "hash_ids": [3]}
"""
EXPECTED = [(0, 400, 40), (1, 1200, 1), (4, 3, 5)]


@pytest.fixture
def replay(tmp_path):
    def load(data, **flags):
        (tmp_path / "trace").write_bytes(data if isinstance(data, bytes) else data.encode())
        (requests,) = BenchLoadSettings(trace=tmp_path / "trace", **flags).loads().values()
        return requests

    return load


def shape(requests):
    return [(request.at_s, request.prompt_tokens, request.output_tokens) for request in requests]


@each_way_to_save
@pytest.mark.parametrize("text", [AZURE, MOONCAKE], ids=["Azure", "Mooncake"])
def test_a_trace_gives_the_same_however_it_was_saved(text, save, replay):
    assert shape(replay(save(text))) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        AZURE.replace(",", "\t"),
        AZURE.replace(",", " | "),
        "sep=;\n" + AZURE.replace(",", ";").replace(".", ",") + ";;\n",
        "Our traffic\n" + AZURE.lower().replace("\n", ",\n"),
        "".join(f'"{line.replace(",", chr(34) + ", " + chr(34))}"\n' for line in AZURE.splitlines()),
        "".join(",".join(reversed(line.split(","))) + "\n" for line in AZURE.splitlines()),
    ],
)
def test_and_whatever_a_spreadsheet_made_of_it(text, replay):
    assert shape(replay(text)) == EXPECTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        (AZURE.replace("ContextTokens", "Tokens"), "columns TIMESTAMP, ContextTokens"),
        (AZURE.replace("1200", "1.200"), "line 4 .*ContextTokens .*'1.200'"),
        (AZURE.replace("1200", "1,200"), "line 4 .*4 values"),
        (AZURE.replace("2024-01-31", "01/02/2024"), "line 2 .*TIMESTAMP"),
        (AZURE.replace(",3,5", ",3"), "line 3 .*GeneratedTokens"),
        (MOONCAKE.replace("1200", "-1"), "line 2 .*input_length"),
        (MOONCAKE.replace("4500", '"soon"'), "line 3 .*milliseconds"),
        (MOONCAKE[:-5], "line 3 .*not JSON"),
        (b"\x1f\x8b\x08\x00\xff", "not UTF-8"),
    ],
    ids=range(10),
)
def test_a_trace_that_could_be_misread_is_refused_with_the_cause(text, cause, replay):
    with pytest.raises(SetupError, match=cause):
        replay(text)


def test_a_part_of_a_trace_is_shortened_and_stretched_to_a_rate(replay):
    assert shape(replay(AZURE, skip=1, requests=2, length_divisor=4, rate=["0.25"])) == [(0, 300, 1), (8, 1, 2)]
    with pytest.raises(SetupError, match="has 3 requests, and 4 are needed"):
        replay(AZURE, skip=2, requests=2)


def test_equal_blocks_are_equal_tokens_within_a_run_and_only_there(replay):
    requests = replay(MOONCAKE, length_divisor=2)
    first, second, third = (PROMPT_FORMS[0].prompt_for(request, "run")["prompt"] for request in requests)
    assert (len(first), len(second), len(third)) == (200, 600, 1)
    assert second[:200] == first != PROMPT_FORMS[0].prompt_for(requests[0], "next run")["prompt"]
    assert second[:256] != second[256:512]


def test_poisson_arrivals_have_the_rate_and_its_spread():
    (requests,) = BenchLoadSettings(requests=5000, rate=["4"]).loads().values()
    gaps_s = [later.at_s - earlier.at_s for earlier, later in pairwise(requests)]
    assert (fmean(gaps_s), stdev(gaps_s)) == pytest.approx((0.25, 0.25), rel=0.05)
