import pytest

from tests.support.deployment import Deployment


@pytest.fixture(scope="session")
def cluster(default_model, tmp_path_factory):
    """The default model on one prefill and one decode node."""
    with Deployment(default_model, tmp_path_factory.mktemp("interop")) as deployment:
        yield deployment.serve(f"--served-model-name={default_model}", "--served-model-name=local")
        deployment.wait_until_clean()
        assert deployment.metric("requests_ended_total", outcome="rejected") == 0
