"""The project as users get it, and what an installed copy must be able to do."""

import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.deployment import Deployment
from tests.support.models import SCRIPT

ROOT = Path(__file__).parents[2]


def build_wheel(folder):
    """From the sdist, so a file that either lacks is missing."""
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", f"--outdir={folder}", ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


def install_offline(wheel, folder):
    """Into a new environment, which gets links to our copies of what the wheel requires, and to nothing else."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", f"--python={folder}/bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-index", "--no-deps", wheel], check=True)
    libraries = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (baton,) = metadata.distributions(path=[str(libraries)])
    for library in _required_by(baton):
        for name in {file.parts[0] for file in library.files} - {"..", "__pycache__"}:
            if not (libraries / name).exists():
                (libraries / name).symlink_to(library.locate_file(name))
    return folder / "bin" / "baton"


def _required_by(distribution, extras=()):
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": each}) for each in ("", *extras)):
            library = metadata.distribution(requirement.name)
            yield library
            yield from _required_by(library, requirement.extras)


def assert_serves(command, scripted_model, folder, **options):
    with Deployment(scripted_model, folder) as cluster:
        cluster.serve(program=command, cwd=folder, **options)
        reply = cluster.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Go!"}]})
        assert reply.json()["choices"][0]["message"]["content"] == SCRIPT
        for file in (ROOT / "pd_master" / "page").iterdir():
            path = "/" if file.name == "index.html" else f"/page/{file.name}"
            assert cluster.http.get(path).content == file.read_bytes()
