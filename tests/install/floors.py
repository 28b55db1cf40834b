"""Prints constraints for pip that hold each library which users install to the lowest version that Baton admits."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in project["dependencies"] + extras["plot"] + extras["torch"] + extras["video"]:
    print("==".join(re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()))
