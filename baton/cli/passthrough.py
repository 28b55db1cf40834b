"""Gives what follows `--` to the engine."""

import os
from dataclasses import fields
from typing import Any

from typer.core import TyperArgument, TyperCommand

from baton.flags import flag_name, variable_name
from baton_common.settings import BackendSettings


class PassthroughCommand(TyperCommand):
    """`--` also shields a MODEL or a PROMPT, as in any command, so the first word after it may be that."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, surplus, _ = self.make_parser(ctx).parse_args(list(args))
        (own,) = (values.get(each.name or "") for each in self.params if isinstance(each, TyperArgument))
        head, shielded = args[: len(args) - len(surplus)], list[str]()
        if isinstance(own, str) and head[-2:] == ["--", own]:
            is_flag = own.startswith("-") and (surplus or _names_an_engine(values))
            head, shielded, surplus = (head[:-2], [], [own, *surplus]) if is_flag else (head[:-2], head[-2:], surplus)
        elif surplus and head[-1:] == ["--"]:
            head = head[:-1]
        else:
            return super().parse_args(ctx, args)
        return super().parse_args(ctx, [*head, *(f"{flag_name('backend_args')}={each}" for each in surplus), *shielded])


def _names_an_engine(values: dict[str, Any]) -> bool:
    return any(field.name in values or variable_name(field.name) in os.environ for field in fields(BackendSettings))
