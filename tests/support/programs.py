"""Programs that `make programs` installs."""

import os
import shutil
import sys
from pathlib import Path


def program(*names):
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    found = next(filter(None, (shutil.which(name, path=search_path) for name in names)), None)
    assert found, f"{names[0]} is missing; run `make programs`"
    return found
