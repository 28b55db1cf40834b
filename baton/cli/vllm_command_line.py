"""Rewrites a `vllm serve` command line as one of `baton serve`, before typer parses it.

This file knows vLLM's syntax, and `vllm_flags` what its flags mean. Baton's own flags pass through, so the two can be
mixed, and whatever follows `--` is left as it is.
"""

import difflib
import json
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from typer.core import TyperOption

from baton.cli.passthrough import PassthroughCliCommand
from baton.cli.vllm_flags import OFF, ON, PARALLEL_SIZES, SHORT_NAMES, VLLM_FLAGS, Arity, FlagTranslation
from baton.flags import flag_name, variable_name
from baton.launcher.settings import RoleParallelSettings
from baton.terminal.files import read_text
from baton.terminal.text import one_line
from baton_common.errors import SetupError
from baton_common.settings import EngineKind

NOTES = "vllm_notes"  # the key in the command's `context.meta` of what it should log, once its logging is set up

_MODEL, _CONFIG = "--model", "--config"
_YAML_NULLS = "", "null", "~"
_LAYOUT_SETTINGS = "prefill", "decode", "unified", *(each.name for each in fields(RoleParallelSettings))


class ServeCliCommand(PassthroughCliCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = (each for each in self.get_params(ctx) if isinstance(each, TyperOption))
        own = {name: Arity.SWITCH if each.is_flag else Arity.ONE for each in options for name in each.opts}
        args, ctx.meta[NOTES] = translate(args, own)
        return super().parse_args(ctx, args)


@dataclass
class _GivenFlag:
    name: str  # in full, with dashes, and without a `no-`
    typed: str  # as messages name it
    value: str | None  # None if it is missing
    key: str = ""  # of one field of a JSON value, as in `--speculative-config.method ngram`
    following: list[str] = field(default_factory=list)  # further values, or else MODEL


def translate(args: list[str], own: Mapping[str, Arity]) -> tuple[list[str], list[str]]:
    """Returns Baton's arguments, and notes to log. `own` has Baton's flags. One error names all that must change."""
    arities = {_MODEL: Arity.ONE, _CONFIG: Arity.ONE, **own, **{name: flag.arity for name, flag in VLLM_FLAGS.items()}}
    flags, models, rest = _parse(args, arities)
    if any(flag.name in ("-h", "--help") for flag in flags):
        return ["--help"], []
    flags = _with_config(flags, arities)
    arguments, flags = _take_model(flags, models)
    flags, notes, problems = _effective(flags, own, arities), list[str](), list[str]()
    runs_vllm = (_setting("backend", flags) or "").lower() == EngineKind.VLLM
    for flag in flags:
        try:
            argument, note, tunes_engine = _translate_flag(flag, arities)
            if tunes_engine and runs_vllm:
                raise ValueError("move it behind --, from where it goes to vLLM")
        except ValueError as error:
            problems.append(f"{flag.typed}: {error}.")
            continue
        arguments += [] if argument is None else [argument]
        if argument is not None and flag.name not in own:
            note = f"is taken as {argument.replace('=', ' ', 1)}" + (f", which {note}" if note else "")
        notes += [] if note is None else [f"{flag.typed} {note}"]

    sizes = {flag.name: flag.typed for flag in flags if flag.name in PARALLEL_SIZES}
    layout = [name for name in _LAYOUT_SETTINGS if _setting(name, flags)]
    if data_parallel := sizes.get("--data-parallel-size"):
        problems += [f"{data_parallel}: remove it, since {flag_name(name)} chooses the nodes." for name in layout[:1]]
    elif sizes and not layout:  # vLLM runs one engine on that many devices; a pair of nodes would take twice as many
        arguments.append("--unified=1")
        notes.append("there is one unified node, as in vLLM; --prefill 1 --decode 1 would give each phase its own")
    if os.environ.get("VLLM_API_KEY") and not (_setting("api_key", flags) or _setting("api_key_file", flags)):
        notes.append("VLLM_API_KEY is not read, so the API has no key; set BATON_API_KEY")
    if problems:
        raise SetupError(" ".join(dict.fromkeys(problems)))
    return [*arguments, *rest], [one_line(note) for note in dict.fromkeys(notes)]


def _parse(args: list[str], arities: Mapping[str, Arity]) -> tuple[list[_GivenFlag], list[str], list[str]]:
    """Returns the flags, the words that can only be MODEL, and all from `--` on."""
    flags, models, words = list[_GivenFlag](), list[str](), deque(args)
    while words and words[0] != "--":
        if not _is_flag(word := words.popleft()):
            models.append(word)
            continue
        spelled, equals, value = re.sub(r"^-O(?=\w)", "-O=", word).partition("=")
        flags.append(flag := _named(spelled, arities))
        arity = arities.get(flag.name)
        if equals:
            flag.value = None if arity is Arity.SWITCH else value
        elif arity not in (Arity.SWITCH, None) and words and not _is_known_flag(words[0], arities):
            flag.value = words.popleft()
        while arity in (Arity.SEVERAL, None) and words and not _is_flag(words[0]):
            flag.following.append(words.popleft())
    return flags, models, list(words)


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-"


def _is_known_flag(word: str, arities: Mapping[str, Arity]) -> bool:
    """A value may begin with a dash. But a flag whose value is missing must not swallow the next, such as --api-key."""
    return word == "--" or (_is_flag(word) and _named(word.partition("=")[0], arities).name in arities)


def _named(spelled: str, arities: Mapping[str, Arity]) -> _GivenFlag:
    """The flag that is spelled so. It has a value only if it is a switch."""
    typed, _, key = spelled.partition(".")
    name = SHORT_NAMES.get(dashed := typed.replace("_", "-"), dashed)
    positive = name.replace("--no-", "--", 1)
    if name not in arities and positive in VLLM_FLAGS and arities[positive] is Arity.SWITCH:
        return _GivenFlag(positive, typed, OFF)
    return _GivenFlag(name, typed, ON if arities.get(name) is Arity.SWITCH else None, key)


def _with_config(flags: list[_GivenFlag], arities: Mapping[str, Arity]) -> list[_GivenFlag]:
    """Puts the flags of a --config file first, except those that the command line has too."""
    paths, others = [flag.value for flag in flags if flag.name == _CONFIG], [f for f in flags if f.name != _CONFIG]
    match paths:
        case []:
            return flags
        case [str(path)]:
            overridden = {flag.name for flag in others}
            return [*(flag for flag in _read_config(path, arities) if flag.name not in overridden), *others]
    raise SetupError("--config takes one YAML file.")


def _read_config(path: str, arities: Mapping[str, Arity]) -> Iterator[_GivenFlag]:
    import yaml  # here, since most commands have no use for it

    try:
        content = yaml.load(read_text(Path(path)), yaml.BaseLoader)  # all as text, or a key 012 would become 10
    except (yaml.YAMLError, ValueError, RecursionError) as error:  # its message would quote the line, secrets and all
        mark = getattr(error, "problem_mark", None)
        raise SetupError(f"Cannot read {path}: it is not YAML{f' at line {mark.line + 1}' if mark else ''}.") from error
    if not isinstance(content, dict | None):
        raise SetupError(f"Cannot read {path}: each line should be a flag's name and its value, as in `port: 8000`.")
    for name, values in (content or {}).items():
        for value in values if isinstance(values, list) else [] if values in _YAML_NULLS else [values]:
            flag = _named(f"--{name.removeprefix('--')}", arities)
            flag.typed = f"{name} in {path}"
            if arities.get(flag.name) is not Arity.SWITCH:
                flag.value = value if isinstance(value, str) else json.dumps(value)
            elif (is_on := yaml.SafeLoader.bool_values.get(str(value).lower())) is None:
                raise SetupError(f"{flag.typed}: give true or false.")
            elif not is_on:
                flag.value = OFF if flag.value == ON else ON
            yield flag


def _take_model(flags: list[_GivenFlag], models: list[str]) -> tuple[list[str], list[_GivenFlag]]:
    """Returns the positional arguments, and the other flags with one value each.

    In `--api-key a b`, the `b` is a second key if the model is named elsewhere, as vLLM requires, and else MODEL.
    """
    named = [flag for flag in flags if flag.name == _MODEL and flag.value is not None]
    if models and any(flag.typed == _MODEL for flag in named):
        raise SetupError("Give the model once, either as MODEL or as --model.")
    models, others = models or [str(flag.value) for flag in named[-1:]], list[_GivenFlag]()
    has_model = bool(models)
    for flag in flags:
        if flag not in named:
            others.append(flag)
        if has_model:
            others += [_GivenFlag(flag.name, flag.typed, word) for word in flag.following]
        else:
            models += flag.following
    return models, others


def _effective(flags: list[_GivenFlag], own: Mapping[str, Arity], arities: Mapping[str, Arity]) -> list[_GivenFlag]:
    """Gathers dotted keys into one JSON value. The last of two flags counts, but typer decides for Baton's own."""
    objects = dict[str, dict[str, str]]()
    for flag in flags:
        if flag.key and flag.value is not None and flag.name not in own:
            objects.setdefault(flag.name, {})[flag.key] = flag.value
            flag.value, flag.key = json.dumps(objects[flag.name]), ""
    last = {flag.name: flag for flag in flags}
    return [
        flag
        for flag in flags
        if flag is last[flag.name] or (flag.name in own and arities[flag.name] is not Arity.SWITCH)
    ]


def _translate_flag(flag: _GivenFlag, arities: Mapping[str, Arity]) -> FlagTranslation:
    if flag.name not in arities:
        if near := difflib.get_close_matches(flag.name, arities, 1, cutoff=0.85):
            raise ValueError(f"there is no such flag; did you mean {near[0]}? Otherwise remove it")
        raise ValueError(
            "there is no such flag; remove it, or if it is vLLM's, give --backend vllm and move it behind --"
        )
    is_switch = arities[flag.name] is Arity.SWITCH
    if flag.value is None:
        raise ValueError("it takes no value" if is_switch else "it needs a value")
    if flag.key:
        raise ValueError("it takes no key after a dot")
    if flag.name in VLLM_FLAGS:
        return VLLM_FLAGS[flag.name].translate(flag.value)
    if is_switch:
        return FlagTranslation(flag.name if flag.value == ON else None)
    return FlagTranslation(f"{flag.name}={flag.value}")


def _setting(name: str, flags: list[_GivenFlag]) -> str | None:
    """The value of one of Baton's settings, from its flag or else its variable."""
    given = [flag.value for flag in flags if flag.name == flag_name(name)]
    return given[-1] if given else os.environ.get(variable_name(name))
