"""The project as users get it, and what an installed copy must be able to do."""

import subprocess
import sys
from pathlib import Path

from tests.support.deployment import Deployment
from tests.support.models import SCRIPT

ROOT = Path(__file__).parents[2]


def build_wheel(folder):
    """From the sdist, so a file that either lacks is missing."""
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", f"--outdir={folder}", ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


def assert_serves(command, scripted_model, folder, **options):
    with Deployment(scripted_model, folder) as cluster:
        cluster.serve(program=command, cwd=folder, **options)
        reply = cluster.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Go!"}]})
        assert reply.json()["choices"][0]["message"]["content"] == SCRIPT
        for file in (ROOT / "pd_master" / "page").iterdir():
            path = "/" if file.name == "index.html" else f"/page/{file.name}"
            assert cluster.http.get(path).content == file.read_bytes()
