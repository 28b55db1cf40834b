"""Baton in an empty virtual environment outside the checkout. Each test installs all its dependencies."""

import subprocess
import sys

import pytest

from tests.support.distributions import ROOT, assert_serves, build_wheel


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_serves_a_chat_and_the_page(source, scripted_model, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    programs = tmp_path / "env" / "bin"
    what = build_wheel(tmp_path) if source == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([programs / "pip", "install", "--quiet", f"--constraint={ROOT}/constraints.txt", what], check=True)
    assert_serves([programs / "baton"], scripted_model, tmp_path)

    refusal = subprocess.run(
        [programs / "baton", "bench", "--plot=a.png"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "pip install 'baton-serve[plot]'" in refusal.stderr
