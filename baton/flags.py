"""Settings classes as command-line flags, and back, so that each flag is declared once for all commands."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from dataclasses import Field, fields, is_dataclass
from enum import EnumType
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from baton_common.errors import SetupError

_METAVARS = {bool: "", int: "N", float: "FLOAT", Path: "PATH"}
_ACRONYMS = "Api", "Cli", "Slo", "Tls"


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def variable_name(field_name: str) -> str:
    return f"BATON_{field_name.upper()}"


def option(name: str, metavar: str, description: str, *aliases: str, **more: Any) -> Any:
    """Declares a flag that belongs to no settings class, with its `BATON_*` variable."""
    flags = flag_name(name), *aliases
    variable = variable_name(name)
    return typer.Option(*flags, envvar=variable, show_envvar=False, metavar=metavar, help=description, **more)


def with_settings(command: Callable[..., None], **fixed: Any) -> Callable[..., None]:
    """Shows typer a flag for each field of the command's dataclass parameters. Parameters in `fixed` get no flags."""
    parameters = [p for p in inspect.signature(command).parameters.values() if p.name not in fixed]
    groups: dict[str, Any] = {p.name: p.annotation for p in parameters if is_dataclass(p.annotation)}

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: _value(field, values.pop(field.name)) for field in fields(group)})
        command(**values, **fixed)

    flat = [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in parameters if p.name not in groups]
    flat += [_parameter(field, group) for group in groups.values() for field in fields(group)]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run


def to_arguments(*groups: Any) -> list[str]:
    """The command line that gives these settings. Secrets are left out, since any user can read a command line."""
    arguments = []
    for group in groups:
        for field in fields(group):
            value = getattr(group, field.name)
            if field.metadata.get("secret"):
                continue
            if field.metadata.get("positional"):
                arguments.append(str(value))
            elif value is True:
                arguments.append(flag_name(field.name))
            elif isinstance(value, list):
                arguments += [f"{flag_name(field.name)}={item}" for item in value]
            elif value is not None and value is not False:
                arguments.append(f"{flag_name(field.name)}={value}")
    return arguments


def to_environment(*groups: Any) -> dict[str, str]:
    """The environment variables that give the secrets among these settings."""
    values = [(field, getattr(group, field.name)) for group in groups for field in fields(group)]
    return {
        variable_name(field.name): "\n".join(value) if isinstance(value, list) else value
        for field, value in values
        if field.metadata.get("secret") and value
    }


def checked_secret(name: str, value: str | None) -> str | None:
    """Strips the newline that a secret read from a file ends in. Refuses an empty one, which would turn auth off."""
    text = os.environ.get(variable_name(name)) if value is None else value
    if text is not None and not (text.strip() and text.strip().isascii() and text.strip().isprintable()):
        raise SetupError(f"{flag_name(name)} and {variable_name(name)} must be printable ASCII, and not empty.")
    return text and text.strip()


def _value(field: Field[Any], value: Any) -> Any:
    if field.metadata.get("once") and len(set(value or ())) > 1:
        raise SetupError(f"{flag_name(field.name)} can be given only once.")
    if field.metadata.get("once") or field.metadata.get("joined"):
        return value and (value[0] if field.metadata.get("once") else ",".join(value))
    if not field.metadata.get("secret"):
        return value
    if isinstance(value, list):
        return [checked_secret(field.name, each) for each in value]
    return checked_secret(field.name, value)


def one_value_a_line(context: typer.Context, parameter: typer.CallbackParam, values: list[str] | None) -> Any:
    """Splits a variable at newlines. Typer would split it at spaces, which a key or a model's name may contain."""
    source = context.get_parameter_source(parameter.name or "")
    if source is not None and source.name == "ENVIRONMENT":
        return os.environ[str(parameter.envvar)].strip().splitlines() or None
    return values or None


def _metavar(kind: Any) -> str:
    return "|".join(kind) if isinstance(kind, EnumType) else _METAVARS.get(kind, "TEXT")


def _parameter(field: Field[Any], group: Any) -> inspect.Parameter:
    options = {**field.metadata, "envvar": variable_name(field.name), "show_envvar": False}
    options.pop("secret", None)
    if is_repeated := options.pop("several", False) or options.pop("joined", False) or options.pop("once", False):
        options["callback"] = one_value_a_line
    if options.pop("positional", False):
        flag = typer.Argument(**options, metavar=field.name.upper())
    else:
        options.setdefault("metavar", _metavar((get_args(field.type) or [field.type])[0]))
        words = re.findall("[A-Z][a-z]*", group.__name__.removesuffix("Settings"))
        title = " ".join(word.upper() if word in _ACRONYMS else word for word in words)
        flag = typer.Option(flag_name(field.name), **options, rich_help_panel=title)
    annotation = Annotated[list[str] | None if is_repeated else field.type, flag]  # type: ignore[valid-type]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)
