"""How many chat templates' tool calls and reasoning parse back to what they were: `make bench-templates`.

`TEMPLATES` is a folder of Jinja files, such as `models/templates` in llama.cpp's repository. Plain Jinja, which runs
more templates than `transformers` does, writes each reply. Baton parses it whole, cut in two at every place, and a
character at a time. A template comes without its tokenizer, so its markers and the usual stop tokens stand in for one.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from jinja2.sandbox import SandboxedEnvironment
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from pd_master.chat.conversation import Conversation
from pd_master.chat.output_format import OutputFormat, ReasoningState
from pd_master.chat.reply_parser import ReplyParser, join_parts
from pd_master.chat.template import ChatTemplate
from pd_master.chat.tools import ToolSet
from pd_master.errors import RequestError

_STOPS = (
    "<|im_end|> <seed:eos> <|END_OF_TURN_TOKEN|> <|message_sep|> <|ifm|im_end|> <|end_of_msg|> <end_of_sentence> [e~[ "
    "</s> <SPECIAL_12> <sep> <\uff5cend▁of▁sentence\uff5c> <turn|> <|tool_response> <end_of_turn> <|end_of_text|> "
    "<|role_end|> <|call|> <|return|> <|eom_id|> <|eot_id|> <|eot|> </assistant> <\uff5chy_eos:opensource\uff5c> "
    "<|content_model_end_sampling|> <|calls|> <|assistant_end|>"
)
_MARKERS = re.compile(r"<\|[\w:▁\"]+\|>|<\|\w+>|<\w+\|>|<\uff5c[\w▁]+\uff5c>|\[[A-Z_/]{4,}\]|</?(?:think|tool_call)>")
_OBJECT = {"type": "object", "additionalProperties": {"type": "string"}}
_TYPES: dict[str, dict[str, Any]] = {
    **{name: {"type": kind} for name, kind in {"city": "string", "code": "string", "n": "integer"}.items()},
    "on": {"type": "boolean"},
    "opts": _OBJECT,
    "rows": {"type": "array", "items": _OBJECT},
}
_PROPERTIES = {name: {**kind, "description": "A value"} for name, kind in _TYPES.items()}
_FUNCTION = {"description": "A function", "parameters": {"type": "object", "properties": _PROPERTIES, "required": []}}
TOOLS = [{"type": "function", "function": {"name": name, **_FUNCTION}} for name in ("get_weather", "get-time")]
NESTED = {"city": 'Zürich 東京 "x" it\'s', "code": "12", "n": -3, "on": False, "rows": [{"k": 1}, {"k": 2}]}
NESTED["opts"] = {"a": {"b": [1.5, "é", True]}, "c": "x, y"}
MARKUP = {"city": "a\n  b <c> {d}"}
QUESTION, THOUGHT, TEXT = "the_question", "the_thought é", "the_text é"
USER = {"role": "user", "content": QUESTION}


class Reply(NamedTuple):
    reasoning: str
    content: str
    calls: Sequence[tuple[str, Any]]


_CALL = [("get_weather", MARKUP)]
CASES = {
    "Tool calls": [
        Reply("", "", [("get_weather", NESTED)]),
        Reply("", "", [*_CALL, ("get-time", NESTED)]),
        Reply("", "", [("get-time", {})]),
        Reply(THOUGHT, "", _CALL),
    ],
    "Text and then a call": [Reply("", TEXT, _CALL)],
    "Reasoning": [Reply(THOUGHT, TEXT, []), Reply(THOUGHT, "", _CALL)],
}


class TemplateUnderTest:
    def __init__(self, file: Path) -> None:
        source = file.read_text("utf-8")
        self._stops = _STOPS.split() + ["<|end|>"] * ("<|end|>" in source and "<|channel|>" not in source)
        backend = Tokenizer(models.BPE())
        backend.add_special_tokens(sorted({*_MARKERS.findall(source), *self._stops}))
        pretrained: Any = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")  # type: ignore[no-untyped-call]
        self._template = ChatTemplate(pretrained, source, pretrained.convert_tokens_to_ids(self._stops))
        jinja = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        jinja.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False, "default": list, **options}
        )
        jinja.globals |= {"bos_token": "<s>", "eos_token": "</s>", "strftime_now": datetime.now().strftime}
        self._jinja = jinja.from_string(re.sub(r"{%-? *(end)?generation *-?%}", _as_comment, source))

    def round_trips(self, kind: str) -> Iterator[bool]:
        """Leaves out the replies that the template cannot write."""
        for reply in CASES[kind]:
            whole = next(filter(None, self._renderings(reply)), "")
            reply = reply._replace(reasoning=reply.reasoning * (THOUGHT in whole), content=TEXT * (TEXT in whole))
            if whole and (reply.reasoning if kind == "Reasoning" else kind == "Tool calls" or reply.content):
                try:
                    yield _parses_back(*self._after_prompt(whole, bool(reply.reasoning)), reply)
                except RequestError:
                    yield False

    def _renderings(self, reply: Reply) -> Iterator[str]:
        """Yields what follows the question. Templates want arguments as an object or as JSON, and "" or no content."""
        for content, as_json in product([reply.content] if reply.content else ["", None], [False, True]):
            functions = [
                {"name": name, "arguments": json.dumps(given, ensure_ascii=False) if as_json else given}
                for name, given in reply.calls
            ]
            calls = [{"id": f"abcdefgh{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
            turn = {"role": "assistant", "content": content, **({"tool_calls": calls} if calls else {})}
            turn |= dict.fromkeys(["reasoning_content", "reasoning", "thinking"] * bool(reply.reasoning), THOUGHT)
            switches = dict.fromkeys(["enable_thinking", "thinking"], bool(reply.reasoning))
            with suppress(jinja2.TemplateError, TypeError):
                text = self._jinja.render(messages=[USER, turn], tools=TOOLS, add_generation_prompt=False, **switches)
                text = _after_question(text)
                if all(name in text for name, _ in reply.calls) and "{'" not in text:
                    yield text

    def _after_prompt(self, whole: str, thinks: bool) -> tuple[OutputFormat, str]:
        """Cuts the reply out as the model would write it: after Baton's prompt, and up to a stop token."""
        switches = dict.fromkeys(["enable_thinking", "thinking"], thinks)
        conversation = Conversation([USER], ToolSet(TOOLS), switches, effort="high" if thinks else "none")
        rendered = conversation.render(self._template)
        output, prompt = conversation.output_format(rendered, self._template), _after_question(rendered)
        shared = re.sub(r"(<[^<>]*|\[[^\[\]]*)$", "", os.path.commonprefix([prompt, whole]))  # noqa: RUF071
        text, closer = whole.removeprefix(shared), output.reply.reasoning.closer
        if not thinks and prompt.removeprefix(shared).strip().endswith(closer):
            text = text.lstrip().removeprefix(closer)
        if not thinks and output.reasoning_state is ReasoningState.OPENED and closer not in text:
            text = closer + text
        last = max(0, *(text.rfind(word) for word in (TEXT, "rows", "city", "get-time")))
        return output, text[: min([at for stop in self._stops if (at := text.find(stop, last)) >= 0], default=None)]


def _as_comment(tag: re.Match[str]) -> str:
    return tag[0].replace("%", "#")


def _after_question(text: str) -> str:
    return text.rpartition(QUESTION)[2].removeprefix("/nothink")


def _parse(output: OutputFormat, fragments: Sequence[str]) -> Reply:
    parser = ReplyParser(output, streamed=len(fragments) > 1)
    parts = [parser.add(each, last=number == len(fragments)) for number, each in enumerate(fragments, 1)]
    calls = [(call.name, call.arguments) for call in join_parts(call for part in parts for call in part.tool_calls)]
    return Reply("".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls)


def _parses_back(output: OutputFormat, text: str, reply: Reply) -> bool:
    whole = _parse(output, [text])
    calls = [(name, json.loads(arguments)) for name, arguments in whole.calls]
    cuts = [list(text), *([text[:at], text[at:]] for at in range(len(text)))]
    is_right = Reply(whole.reasoning.strip(), whole.content.strip(), calls) == reply
    return is_right and all(_parse(output, fragments) == whole for fragments in cuts)


def main() -> None:
    if "TEMPLATES" not in os.environ:
        print("Give TEMPLATES=FOLDER to check chat templates.")
        return
    templates = {file.stem: TemplateUnderTest(file) for file in sorted(Path(os.environ["TEMPLATES"]).glob("*.jinja"))}
    print(f"| Of {len(templates)} templates | Write them | Parse back | Do not |\n|---|---|---|---|")
    for kind in CASES:
        results = {name: found for name, template in templates.items() if (found := list(template.round_trips(kind)))}
        failed = [name for name, found in results.items() if not all(found)]
        print(f"| {kind} | {len(results)} | {len(results) - len(failed)} | {', '.join(failed)} |")


if __name__ == "__main__":
    main()
