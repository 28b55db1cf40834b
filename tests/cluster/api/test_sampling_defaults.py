"""A checkpoint's `generation_config.json` fills in what a request leaves out."""

import json
from shutil import copytree

import pytest

from tests.support.deployment import Deployment

DEFAULTS = {"temperature": 0.6, "top_p": 0.8, "top_k": 9, "min_p": 0.2, "repetition_penalty": 1.4}
NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}


def with_config(model, folder, **fields):
    file = copytree(model, folder / "model") / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    return file.parent


@pytest.fixture(scope="module")
def cluster(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("defaults")
    with Deployment(with_config(tiny_model, folder, do_sample=True, **DEFAULTS), folder) as deployment:
        yield deployment.serve("--unified=1")


def test_each_default_applies_unless_the_request_gives_its_own(cluster, unified):
    def ids(server, **fields):
        return server.complete("Hello", max_tokens=150, **fields).token_ids

    plain = ids(unified)
    assert ids(cluster) == ids(cluster, **dict.fromkeys(DEFAULTS)) == ids(unified, **DEFAULTS)
    assert ids(cluster, **NEUTRAL) == plain
    for name, value in DEFAULTS.items():
        assert ids(cluster, **NEUTRAL | {name: None}) == ids(unified, **{name: value}) != plain
    assert "temperature 0.6, top_p 0.8, top_k 9, min_p 0.2, repetition_penalty 1.4" in cluster.processes[0].log


def test_every_route_has_them_and_the_greedy_routes_stay_greedy(cluster, unified):
    def post(server, path, body):
        return server.http.post(path, json={**body, "seed": 7}).json()

    chat = [{"role": "user", "content": "Hello"}]
    assert cluster.choices(chat)[0] == unified.choices(chat, **DEFAULTS)[0]

    body = {"input": "Hello", "max_output_tokens": 24}
    response, expected = post(cluster, "/v1/responses", body), post(unified, "/v1/responses", body | DEFAULTS)
    assert response["output"][0]["content"] == expected["output"][0]["content"]
    assert (response["temperature"], response["top_p"]) == (0.6, 0.8)

    greedy = unified.complete("Hello", temperature=0, repetition_penalty=1.4, max_tokens=20, ignore_eos=False)
    assert post(cluster, "/llm_generate", {"prompt": "Hello"})["generated_token_ids"] == greedy.token_ids
    reply = cluster.http.post("/generate", json={"inputs": "Hello", "parameters": {"max_new_tokens": 20}})
    assert reply.json()["generated_text"] == [greedy.text]


def test_a_default_that_no_request_could_give_is_named_and_passed_over(tiny_model, tmp_path):
    with Deployment(with_config(tiny_model, tmp_path, top_p=7, top_k=40.0, temperature=None), tmp_path) as deployment:
        master = deployment.master()
        deployment.wait_for_nodes(0)
        assert "ignoring the checkpoint's top_p of 7" in master.log
        assert "where a request gives none: top_k 40\n" in master.log
