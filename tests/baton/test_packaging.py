"""`make test-install` goes further, and installs into empty environments."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from zipfile import ZipFile

import pytest

from tests.support.deployment import PATIENCE_S
from tests.support.distributions import ROOT, assert_serves, build_wheel, install_offline
from tests.support.models import SCRIPT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
PACKAGES = [ROOT / folder for folder in PACKAGES]
FILES = {  # with the name of each in the wheel
    file: str(file.relative_to(package.parent))
    for package in PACKAGES
    for file in package.rglob("*")
    if file.is_file() and file.parent.name != "__pycache__"
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    return install_offline(wheel, tmp_path_factory.mktemp("environment"))


@pytest.fixture
def outside(tmp_path, monkeypatch):
    """No process finds the checkout."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.mark.slow
def test_the_installed_wheel_serves_and_brings_no_torch(installed, scripted_model, outside, tmp_path):
    assert not list(installed.parents[1].glob("lib/*/site-packages/torch"))
    assert_serves([installed], scripted_model, tmp_path)


@pytest.mark.parametrize("files", [["mine.py"], ["mine.py", "__init__.py"]], ids=["namespace", "package"])
@pytest.mark.slow
def test_a_script_imports_both_baton_and_its_own_common_folder(files, installed, scripted_model, outside, tmp_path):
    (tmp_path / "common").mkdir()
    for name in files:
        (tmp_path / "common" / name).write_text("NAME = 'mine'")
    script = "import baton, common.mine, sys; print(common.mine.NAME, baton.LLM(sys.argv[1]).generate('Go!').text)"
    (tmp_path / "script.py").write_text(script)
    command = [installed.with_name("python"), "script.py", scripted_model]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.stdout == f"mine {SCRIPT}\n", done.stderr


@pytest.mark.parametrize(
    "flag",
    ["--device=cuda", *(pytest.param(flag, marks=pytest.mark.slow) for flag in ("--tp=2", "--kernels=reference"))],
)
def test_what_needs_torch_says_how_to_get_it(flag, installed, tiny_model, outside):
    command = [installed, "unified", tiny_model, flag]
    said = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S).stderr
    assert said.endswith("needs torch; install it with `pip install 'baton-serve[torch]'`.\n"), said


def test_the_wheel_has_every_file_and_a_type_checker_sees_the_api(wheel, tmp_path):
    with ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == set(FILES.values()) > {"baton/py.typed", "pd_master/page/index.html"}

    (tmp_path / "use.py").write_text('import baton\nreveal_type(baton.LLM().chat("a", top_k="many").latency_s)')
    command = [sys.executable, "-m", "mypy", f"--cache-dir={ROOT}/.mypy_cache", "--strict", tmp_path / "use.py"]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert re.search(r'Revealed type is "(builtins.)?float"', said), said
    assert '"top_k" to "chat"' in said


def test_every_library_that_the_source_imports_is_a_dependency():
    trees = [ast.parse(file.read_text()) for file in FILES if file.suffix == ".py"]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    outside = {name.partition(".")[0] for name in modules} - {each.name for each in PACKAGES} - sys.stdlib_module_names
    outside -= {"nixl", "ray"}  # extras that are too large for every test run
    outside -= {"cuda"}  # which a torch for CUDA requires
    providers = packages_distributions()
    declared = {re.match(r"[\w-]+", each)[0] for each in PROJECT["project"]["dependencies"]}
    declared |= {"starlette", "pydantic-core"}  # which FastAPI and pydantic pin
    declared |= {"av", "torch", "triton"}  # two extras, and a part of every torch that has CUDA
    declared |= {"opentelemetry-sdk"}  # an extra, whose import name many packages share
    assert {
        name for name in outside if not declared & {each.lower().replace("_", "-") for each in providers[name]}
    } == set()
