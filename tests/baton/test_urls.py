"""Every part of a URL is honoured or refused, and a null in what comes back from it is as if absent."""

import pytest

import baton
from baton_common.errors import SetupError
from baton_common.net.endpoint import HttpEndpoint
from baton_common.settings import EngineKind, ExternalEngineSettings
from external_node.engine_client import ExternalEngineClient, ExternalEngineRefusal
from external_node.selection import running_backend
from tests.support.deployment import eventually, free_port, run_baton
from tests.support.fake_server import USAGE, FakeServer, stream
from tests.support.prefix_proxy import prefix_proxy


@pytest.mark.slow
def test_a_cluster_with_a_token_works_through_a_proxy_that_strips_a_prefix(deployment):
    token, config_port = "--cluster-token=sesame", free_port()
    with prefix_proxy({"/llm/baton": deployment.port, "/config": config_port}) as proxy:
        url, config_server = f"{proxy}/llm/baton", f"--config-server={proxy}/config/"
        deployment.run("config-server", f"--port={config_port}", token)
        deployment.master(token, config_server, f"--announce-url={url}")
        nodes = [
            deployment.node("unified", token, master=url),
            deployment.run("unified", deployment.model, "--threads=1", token, config_server),
        ]
        eventually(lambda: all("joined the master" in node.log for node in nodes) or "404" in nodes[0].log)
        assert [f"joined the master at {url}\n" in node.log for node in nodes] == [True, True]
        assert baton.LLM(url=f"{url}/v1").generate("Hi", max_tokens=3, ignore_eos=True).completion_tokens == 3

        node = deployment.nodes()[0]["id"]
        assert "token differs" in run_baton("drain", node, f"--url={url}", "--cluster-token=other").stderr
        assert run_baton("drain", node, f"--url={url}", token).stdout == f"{node} has left the cluster.\n"


@pytest.mark.parametrize("ending", ["", "/", "/v1"])
def test_an_engine_is_reached_under_its_path(ending):
    with FakeServer() as engine, prefix_proxy({"/caf%C3%A9": engine.server_port}) as proxy:
        assert running_backend(ExternalEngineSettings(backend_url=f"{proxy}/café{ending}"), None) == EngineKind.VLLM


@pytest.mark.parametrize(
    ("path", "route"), [("", "/x"), ("/v1/", "/x"), ("/a%20b/", "/a%20b/x"), ("/v1/v1", "/v1/x"), ("/av1", "/av1/x")]
)
def test_a_url_means_the_same_after_it_has_been_announced(path, route):
    endpoint = HttpEndpoint.parse(f"https://127.0.0.1{path}", "")
    assert HttpEndpoint.parse(str(endpoint), "") == endpoint
    assert endpoint.url_of("/x") == f"https://127.0.0.1:443{route}"


@pytest.mark.parametrize(
    ("url", "part"),
    [
        ("http://me:secret@127.0.0.1:1", "credentials"),
        (":secret@127.0.0.1:1", "credentials"),
        ("http://127.0.0.1:1/a?key=secret", "query"),
        ("http://127.0.0.1:1/a#secret", "fragment"),
    ],
)
def test_a_part_that_cannot_be_honoured_is_refused_and_not_repeated(url, part):
    with pytest.raises(SetupError, match=f"^--master .*{part}") as flag:
        HttpEndpoint.parse(url, "--master")
    with pytest.raises(baton.BatonError, match=part) as argument:
        baton.AsyncLLM(url=url)
    assert "secret" not in f"{flag.value} {argument.value}"


def test_bench_does_not_take_a_query_for_a_name_and_another_url():
    assert "query" in run_baton("bench", f"--url=127.0.0.1:{free_port()}?next=127.0.0.1:{free_port()}").stderr


def test_the_client_takes_a_null_for_an_absent_field():
    chunks = [
        {"error": None, "choices": [{"text": "a", "delta": None, "finish_reason": "stop"}]},
        {"error": None, "choices": [{"text": None, "finish_reason": None}]},
        {"choices": None, "usage": USAGE["usage"] | {"prompt_tokens_details": {"cached_tokens": None}}},
    ]
    with FakeServer(lambda _: stream(*chunks)) as server:
        result = baton.LLM(url=server.url).generate("Hi")
    assert (result.text, result.finish_reason, result.cached_tokens) == ("a", "stop", 0)


async def test_an_engines_null_error_is_no_failure():
    with FakeServer(lambda _: stream({"error": None}, {"error": {"message": "No.", "code": 400}})) as engine:
        engine.models["error"] = None
        async with ExternalEngineClient(HttpEndpoint.parse(engine.url, ""), None) as client:
            assert await client.json("/v1/models") == engine.models
            events = client.events("/generate", {})
            assert await anext(events) == {"error": None}
            with pytest.raises(ExternalEngineRefusal, match="No"):
                await anext(events)
