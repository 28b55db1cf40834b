"""A rolling update, under a stream that began before it."""

import pytest

from baton_common.settings import CpuIsa
from tests.support.deployment import eventually
from tests.support.engines import Probe
from tests.support.launched import LaunchedNodes
from tests.support.models import random_prompt, save_random_model
from tests.support.streams import Stream

PROMPT = random_prompt(100)
SHARED = {"cache_salt": "", "seed": 0}


@pytest.mark.parametrize("layout", ["--unified=1", pytest.param("--prefill=1 --decode=1", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_old_streams_finish_on_the_old_weights_while_new_requests_get_the_new(
    layout, deployment, unified, cache_dir, tmp_path
):
    new, launched = save_random_model(tmp_path / "new", seed=1), LaunchedNodes(tmp_path)
    deployment.serve(
        *layout.split(), "--drain-timeout=1", f"--kv-cache-dir={tmp_path / 'kv'}", env=launched.environment
    )
    count, old_ids = len(deployment.nodes()), deployment.complete(PROMPT, **SHARED).token_ids

    def versions():
        return sorted(node["weights_version"] for node in deployment.nodes())

    with Stream(deployment, PROMPT, max_tokens=20000, **SHARED) as stream:
        stream.goes_on()
        update = deployment.background.submit(deployment.command, "update", new)
        while 1 not in versions():
            assert not update.done(), update.result().stderr
            assert deployment.complete("Hi", max_tokens=1).token_ids
        new_ids = deployment.complete(PROMPT, **SHARED).token_ids
        goal = len(stream) + 100  # which takes longer than --drain-timeout
        eventually(lambda: len(stream) > goal or stream.reader.done())
        assert versions() == [0, 1]
        stream.assert_same_as_on(unified)
    assert update.result().returncode == 0, update.result().stderr
    assert versions() == [1] * count
    assert old_ids != new_ids == deployment.complete(PROMPT, **SHARED).token_ids
    assert new_ids == Probe(new, cache_dir, cpu_isa=CpuIsa.AUTO).generate([PROMPT], len(new_ids))[0][0][len(PROMPT) :]


@pytest.mark.slow
def test_an_update_that_cannot_work_leaves_the_cluster_as_it_was(deployment, unified, tmp_path):
    launched = LaunchedNodes(tmp_path)
    deployment.serve(env=launched.environment)
    broken = save_random_model(tmp_path / "broken", seed=1)
    (broken / "model.safetensors").write_bytes((broken / "model.safetensors").read_bytes()[:-1000])
    for model, reason in [
        (save_random_model(tmp_path / "wider", intermediate_size=104), "another config"),
        (tmp_path / "nowhere", "nowhere"),
        (broken, "safetensors"),
    ]:
        result = deployment.command("update", model)
        assert (result.returncode, reason in result.stderr) == (1, True), result.stderr
        assert [node["weights_version"] for node in deployment.nodes()] == [0, 0]
        assert deployment.complete(PROMPT) == unified.complete(PROMPT)
