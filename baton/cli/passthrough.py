"""Passes the arguments after `--` on to another engine (llama.cpp, vLLM or SGLang), as `backend_args`."""

import os
from dataclasses import fields
from typing import Any

from typer.core import TyperArgument, TyperCommand

from baton.flags import flag_name, variable_name
from baton_common.settings import ExternalEngineSettings


class PassthroughCliCommand(TyperCommand):
    """As in any command, `--` may also escape a MODEL or PROMPT, so the first word after it can be that argument."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, extra, _ = self.make_parser(ctx).parse_args(list(args))
        (positional,) = (values.get(each.name or "") for each in self.params if isinstance(each, TyperArgument))
        head, escaped = args[: len(args) - len(extra)], list[str]()
        if isinstance(positional, str) and head[-2:] == ["--", positional]:
            is_flag = positional.startswith("-") and (extra or _names_an_engine(values))
            head, escaped, extra = (head[:-2], [], [positional, *extra]) if is_flag else (head[:-2], head[-2:], extra)
        elif extra and head[-1:] == ["--"]:
            head = head[:-1]
        else:
            return super().parse_args(ctx, args)
        return super().parse_args(ctx, [*head, *(f"{flag_name('backend_args')}={each}" for each in extra), *escaped])


def _names_an_engine(values: dict[str, Any]) -> bool:
    return any(
        field.name in values or variable_name(field.name) in os.environ for field in fields(ExternalEngineSettings)
    )
