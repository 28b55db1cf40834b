import signal
from functools import cache

import pytest
from hypothesis import settings

from baton_common.settings import DEFAULT_MODEL
from tests.support import families, models, real_models
from tests.support.deployment import Deployment

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it, as would our children


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory, worker_id):
    """Empty at the start of each run, and shared by all its processes, so that kernels are compiled once."""
    own = tmp_path_factory.getbasetemp()
    folder = (own if worker_id == "master" else own.parent) / "cache"
    folder.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BATON_CACHE_DIR", str(folder))
        patch.setenv("XDG_STATE_HOME", str(own / "state"))
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each process would compile Baton again
        yield folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, cache_dir):
    return models.save_random_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def family(tmp_path_factory, cache_dir):
    """The folder of a small model, by its family's name."""
    return cache(lambda name: families.save_family(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def default_model(cache_dir):
    if not real_models.is_on_offer(DEFAULT_MODEL):
        pytest.skip(f"the hub refuses {DEFAULT_MODEL}")
    return DEFAULT_MODEL


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory, cache_dir):
    return models.save_scripted_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def scripted(scripted_model, tmp_path_factory):
    """One unified node with the scripted model."""
    with Deployment(scripted_model, tmp_path_factory.mktemp("alone")) as deployment:
        yield deployment.serve("--unified=1")


@pytest.fixture
def deployment(tiny_model, tmp_path):
    """No process yet; the test starts those that it needs."""
    with Deployment(tiny_model, tmp_path) as deployment:
        yield deployment


@pytest.fixture(scope="session")
def unified(tiny_model, tmp_path_factory):
    """One unified node, whose answers are the reference for every other arrangement."""
    with Deployment(tiny_model, tmp_path_factory.mktemp("unified")) as deployment:
        yield deployment.serve("--unified=1")


@pytest.fixture(scope="session")
def pair(tiny_model, tmp_path_factory):
    """One prefill and one decode node. Tests leave it as they found it."""
    with Deployment(tiny_model, tmp_path_factory.mktemp("pair")) as deployment:
        yield deployment.serve("--page-size=16")
