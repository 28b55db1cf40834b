"""Fuzzes the API with schemathesis, from the schemas in `/openapi.json`."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.deployment import Deployment
from tests.support.pooling_models import save_embedder, save_reranker


@pytest.mark.slow
def test_no_generated_request_gets_a_5xx_or_leaves_anything_behind(tiny_model, tmp_path):
    with Deployment(tiny_model, tmp_path) as cluster:
        added = [f"--add-model={save(tmp_path / save.__name__)} --threads=1" for save in (save_embedder, save_reranker)]
        cluster.serve("--max-model-len=600", "--served-model-name=0", *added)  # a name that is likely to be generated
        options = ["--checks=not_a_server_error", "--seed=1", "--max-examples=60", "--phases=fuzzing"]
        options += ["--mode=all", "--generation-database=none", "--suppress-health-check=all", "--request-timeout=180"]
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{cluster.url}/openapi.json", *options]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

        cluster.wait_until_clean()
        assert cluster.metric("requests_ended_total", outcome="error") == cluster.metric("failovers_total") == 0
        assert cluster.metric("kv_transfers_total") > 30, "many requests should have been served, not only refused"
        assert cluster.metric("pooling_duration_seconds_count") > 0
