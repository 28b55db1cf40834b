"""Requests as a browser sends them for a page of another site."""

import socket

import pytest

from tests.support.deployment import Deployment, assert_error

BODY = '{"prompt": "Hi"}'


def code(cluster, **headers):
    """Sends the request as an HTML form would, which needs no preflight."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    reply = cluster.http.post("/tokenize", content=BODY, headers={"content-type": "text/plain", **headers})
    return reply.status_code if reply.is_success else reply.json()["error"]["code"]


def test_a_foreign_page_gets_no_work_done_on_any_route(pair):
    before = pair.metric("requests_total")
    for path in ("/v1/completions", "/llm_generate", "/tokenize", "/cluster", "/metrics"):
        assert_error(pair.http.post(path, content=BODY, headers={"origin": "https://a.example"}), 403, None)
        assert_error(pair.http.post(path, content=BODY, headers={"host": f"a.example:{pair.port}"}), 403, None)
    assert pair.metric("requests_total") == before


def test_only_the_masters_own_origin_passes_by_default(pair):
    for origin in ("null", "", "http://127.0.0.1:1", "http://127.0.0.1", f"{pair.url}.a.example"):
        assert code(pair, origin=origin, sec_fetch_site="same-site") == "forbidden_origin"
    assert code(pair, origin=pair.url) == code(pair, origin="http://localhost", host="LOCALHOST:80") == 200
    assert code(pair, origin="https://proxy.example", sec_fetch_site="same-origin") == 200


def test_a_name_that_was_pointed_at_loopback_is_refused_though_its_page_has_our_origin(pair):
    for name in ("a.example", "localhost.a.example", "127.0.0.1.a.example", "alocalhost", "[", ""):
        assert code(pair, host=name, origin=f"http://{name}", sec_fetch_site="same-origin") == "forbidden_host"
    for name in ("localhost", "localhost.", "a.localhost", "[::1]", "10.0.0.1", "host.docker.internal"):
        assert code(pair, host=f"{name}:{pair.port}") == 200
    assert code(pair, host=socket.gethostname()) == 200


def test_an_allowed_page_may_read_replies_and_its_name_is_ours(deployment):
    def allowed(origin):
        asking = {"origin": origin, "access-control-request-method": "POST", "access-control-request-headers": "x-a"}
        replies = (
            deployment.http.options("/tokenize", headers=asking),
            deployment.http.post("/tokenize", content=BODY, headers={"origin": origin}),
        )
        return [(reply.status_code, reply.headers.get("access-control-allow-origin")) for reply in replies]

    deployment.master("--allowed-origins=https://A.example:443/, http://localhost:3000")
    deployment.wait_for_nodes(0)
    assert allowed("https://a.example") == [(200, "https://a.example")] * 2
    assert allowed("https://b.example") == allowed("http://a.example") == [(403, None)] * 2
    assert (code(deployment, host="a.example"), code(deployment, host="b.example")) == (200, "forbidden_host")


@pytest.mark.parametrize(("flag", "foreign"), [("--api-key=key", "forbidden_origin"), ("--allowed-origins=*", 200)])
def test_a_key_or_an_open_list_lets_any_name_pass(flag, foreign, tiny_model, tmp_path):
    with Deployment(tiny_model, tmp_path, api_key="key") as deployment:
        deployment.master(flag)
        deployment.wait_for_nodes(0)
        assert (code(deployment, host="a.example"), code(deployment, origin="https://a.example")) == (200, foreign)
