import os
import re
from pathlib import Path
from typing import ClassVar

import httpx
import pytest

from tests.support.backend_suite import PROMPT, Suite, address_of, endless, engine_of
from tests.support.deployment import assert_error

PROGRAM = os.environ.get("VLLM", str(Path(__file__).parents[2] / ".venv-vllm/bin/vllm"))


@pytest.fixture(scope="module", autouse=True)
def on_two_cores():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
        patch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


class TestVllm(Suite):
    backend = "vllm"
    option: ClassVar = {"bad_words": ["a"]}
    wrong_option: ClassVar = {"min_tokens": "many"}

    @staticmethod
    def launch(model, folder):
        return folder, [f"--backend-program={PROGRAM}", "--dtype=float32", "--", "--enforce-eager"]

    def work(self, engine):
        text = httpx.get(f"{address_of(engine)}/metrics", trust_env=False).text
        names = "num_requests_running", "generation_tokens_total"
        return [float(re.search(rf"^vllm:{name}{{.*}} (.*)", text, re.MULTILINE)[1]) for name in names]

    def test_a_stream_survives_the_death_of_the_engines_core(self, cluster):
        """Its server lives on for a moment, and fails each request."""
        (node,) = cluster.nodes()
        (core,) = (each for each in engine_of(node).children() if "EngineCore" in " ".join(each.cmdline()))
        with endless(cluster) as stream:
            core.kill()
            stream.read_beyond(node["id"])

    def test_no_route_generates_without_the_key(self, cluster):
        url = f"{address_of(engine_of(cluster.nodes()[0]))}/invocations"
        assert httpx.post(url, json={"model": cluster.model, "prompt": "a"}, trust_env=False).status_code == 401

    def test_a_value_beyond_its_range_is_the_requests_fault(self, cluster):
        assert_error(cluster.post(PROMPT, backend_options={"min_tokens": 10**6}), 400, None)
