"""`baton generate --input` with a file in OpenAI's batch format."""

import json

import pytest

from baton.terminal.prompts import CliChatMessageBuilder, read_prompts
from tests.support.deployment import run_baton
from tests.support.fake_server import FakeServer, Reply, refusal
from tests.support.saved_files import each_way_to_save

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "temperature": 0}


def request(custom_id, url="/v1/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def jsonl(*lines):
    return "".join(f"{line if isinstance(line, str) else json.dumps(line, ensure_ascii=False)}\n" for line in lines)


def read(folder, data, model=None):
    (folder / "batch").write_bytes(data)
    return read_prompts(folder / "batch", CliChatMessageBuilder(as_chat=False, system=None), {"seed": 1}, model)


def test_each_route_gives_the_reply_that_it_gives_over_http_and_a_bad_line_harms_no_other(pair):
    lines = [
        request("chat", "/v1/chat/completions", **CHAT, stream=True),
        request("text", prompt=["a", "b"], max_tokens=3, seed=1),
        request("response", "/v1/responses", input="Hi", max_output_tokens=4, store=False),
        request("message", "/v1/messages", **CHAT),
        request("refused", prompt="a", top_p=7),
        request("other model", prompt="a", model="gpt-4o-mini"),
        request("chat", prompt="again"),
        request("scale", "/cluster/scale", decode=2),
        '{"custom_id": "torn", "url"',
    ]
    result = pair.command("generate", "--input=-", stdin=jsonl(*lines))
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert {tuple(record) for record in records} == {("id", "custom_id", "response", "error")}
    assert [record["custom_id"] for record in records] == [
        *(line["custom_id"] for line in lines[:6]),
        None,
        "scale",
        None,
    ]
    responses = [record["response"] for record in records[:6]]
    assert [response["status_code"] for response in responses] == [200, 200, 200, 200, 400, 404]
    assert len({record["id"] for record in records} | {response["request_id"] for response in responses}) == 15
    chat, text, response, message, refused, _ = (response["body"] for response in responses)
    assert chat["choices"] == pair.http.post("/v1/chat/completions", json=CHAT).json()["choices"]
    assert text["choices"] == pair.http.post("/v1/completions", json=lines[1]["body"]).json()["choices"]
    assert (response["object"], message["type"], refused["error"]["param"]) == ("response", "message", "top_p")
    assert [record["error"] is None for record in records] == [record["response"] is not None for record in records]
    assert records[6]["error"]["message"] == """Line 7: its "custom_id", 'chat', is also that of line 1"""
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, "baton: 5 of 9 lines failed.")


def test_a_second_run_asks_only_for_what_failed_and_a_wrong_key_is_no_lines_result(tmp_path):
    file, lines = tmp_path / "results.jsonl", [request(name, "/v1/embeddings", input=name) for name in "abcd"]
    lines[0]["body"]["model"] = "embedder"
    faults = {"b": [Reply(413, "<html>Too large</html>")], "c": [Reply(200, "<html>")], "d": [refusal(400, "no")]}

    def answer(body):
        return faults[body["input"]].pop() if faults.get(body["input"]) else Reply(200, json.dumps(body))

    def run():
        server.asked = []
        result = run_baton("generate", f"--url={server.url}", "--input=-", f"--output={file}", stdin=jsonl(*lines))
        return result.returncode, [json.loads(line) for line in file.read_text().splitlines()]

    with FakeServer(answer) as server:
        status, (kept, page, garbled, _) = run()
        assert (status, garbled["error"]["code"]) == (1, "invalid_response")
        assert "Too large" in page["response"]["body"]["error"]["message"]
        faults |= {name: [refusal(401, "invalid_api_key")] for name in "bcd"}
        assert run() == (1, [kept])
        faults.clear()
        lines.reverse()
        status, records = run()
    assert (status, sorted(body["input"] for body in server.asked)) == (0, ["b", "c", "d"])
    assert [record["response"]["body"] for record in records] == [line["body"] for line in lines]
    assert records[-1] == kept | {"line": 4}


@each_way_to_save
def test_a_file_gives_the_same_however_it_was_saved(save, tmp_path):
    azure = {"custom_id": 2, "url": "/chat/completions", "body": {"model": "own"}}
    lines = read(tmp_path, save(jsonl(request("é", prompt="😀"), azure)), model="given")
    assert [line.identity() for line in lines] == [
        ["é", "/v1/completions", {"prompt": "😀", "model": "given"}],
        [2, "/v1/chat/completions", {"model": "own"}],
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"custom_id": None}, 'needs a "custom_id"'),
        ({"custom_id": ["a"]}, 'needs a "custom_id"'),
        ({"method": "DELETE"}, "must be POST"),
        ({"body": "{}"}, '"body" must be a JSON object'),
        ({"temperature": 0}, 'go into "body"'),
        *(
            ({"url": url}, '"url" must be one of')
            for url in (
                None,
                ["/v1/completions"],
                "/cluster/drain",
                "/v1/completions/../../cluster/drain",
                "/v1/completions?a=b",
                "@example.invalid/v1/completions",
                "http://example.invalid/v1/completions",
            )
        ),
    ],
)
def test_a_line_that_is_no_request_for_an_inference_route_is_never_sent(change, cause, tmp_path):
    bad, good = read(tmp_path, jsonl(request("a") | change, request("b")).encode())
    assert (cause in bad.problem, bad.route, good.problem) == (True, "", None)


def test_a_sampling_flag_is_refused_since_it_would_change_no_body():
    with FakeServer() as server:
        result = run_baton("generate", f"--url={server.url}", "--input=-", "--max-tokens=5", stdin=jsonl(request("a")))
    assert (result.returncode, server.asked) == (1, [])
    assert result.stderr.startswith("baton: --max-tokens would have no effect")
