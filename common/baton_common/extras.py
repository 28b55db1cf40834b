"""Imports optional dependencies, and names the pip extra to install when one is missing."""

import importlib
from types import ModuleType

from baton_common.errors import SetupError


def import_extra(module: str, extra: str, feature: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing, command = (error.name or module).partition(".")[0], f"pip install 'baton-serve[{extra}]'"
        raise SetupError(f"{feature} needs {missing}; install it with `{command}`.") from error
