"""Gives what follows `--` to the engine."""

from typing import Any

from typer.core import TyperArgument, TyperCommand

from baton.flags import flag_name


class PassthroughCommand(TyperCommand):
    """`--` also shields a MODEL or a PROMPT that begins with a dash, as in any command."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, passed, _ = self.make_parser(ctx).parse_args(list(args))
        (name,) = (parameter.name or "" for parameter in self.params if isinstance(parameter, TyperArgument))
        own, start = values.get(name), len(args) - len(passed)
        is_flag = isinstance(own, str) and own.startswith("-") and bool(passed or "backend" in values)
        if args[max(0, start - 2) : start] == ["--", own] and not is_flag:
            head, tail = args[: start - 2], args[start - 2 : start]
        elif args[max(0, start - 2) : start] == ["--", own]:
            head, tail, passed = args[: start - 2], [], args[start - 1 :]
        elif passed and args[start - 1 :] == ["--", *passed]:
            head, tail = args[: start - 1], []
        else:
            return super().parse_args(ctx, args)
        return super().parse_args(ctx, [*head, *(f"{flag_name('backend_args')}={each}" for each in passed), *tail])
