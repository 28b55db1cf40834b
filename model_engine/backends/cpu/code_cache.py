"""Guards Numba's cache of compiled kernels.

Numba notices a change only in a function's own file, and loads a damaged entry without a check. So the
cache lives in a folder named for all the kernel sources, with a seal: a checksum of everything in it.
A folder that does not match its seal is emptied before Numba sees it.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numba

from baton_common.system import disk_cache
from model_engine import weights
from model_engine.backends import interface
from model_engine.backends.cpu.target import INSTRUCTION_SET
from model_engine.sampling import sampler

log = logging.getLogger(__name__)


@cache
def code_digest() -> str:
    """Changes with anything that changes the compiled code, such as the constants that kernels import."""
    packages = (Path(file).parent for file in (__file__, weights.__file__))
    sources = [source for package in packages for source in package.rglob("*.py")]
    sources += [Path(sampler.__file__), Path(interface.__file__)]
    # Numba keeps a copy for each place where Baton is installed, and only a folder of its own lets that be evicted.
    return disk_cache.checksum(sources, f"{numba.__version__} {INSTRUCTION_SET} {Path(__file__).resolve()}")


@contextmanager
def compiled_code_cache(cache_folder: Path) -> Iterator[None]:
    """Kernels that are defined inside this block are loaded from the cache, or compiled into it."""
    folder = cache_folder / "kernels" / code_digest()
    with disk_cache.sealed(folder) as sound:
        if not sound:
            log.info("compiling kernels for this CPU; later starts reuse them")
        numba.config.CACHE_DIR = str(folder)
        yield
