"""Small chat templates of our own, one for each kind of format in which models write their replies."""

import re
from functools import cache
from types import SimpleNamespace

from transformers import PreTrainedTokenizerFast

from pd_master.chat.conversation import Conversation
from pd_master.chat.reply_parser import ReplyParser, join_parts
from pd_master.chat.template import ChatTemplate
from pd_master.chat.tools import ToolSet
from pd_master.text.tokenizer import Tokenizer
from tests.support.models import EOS, byte_tokenizer

LISTING = "{% for t in tools or [] %}[has {{ t.function.name }}]{% endfor %}"
THINKING = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}</think>\n\n{% endif %}"
NAME, JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
TEXT_OR_JSON = "{{ v if v is string else v | tojson }}"


def each_call(call, before="", between="", after=""):
    calls = "{% for c in m.tool_calls %}" + call + "{{ '' if loop.last else '" + between + "' }}{% endfor %}"
    return "{% if m.tool_calls %}" + before + calls + after + "{% endif %}"


def each_argument(pair, between=""):
    return (
        "{% for k, v in c.function.arguments.items() %}"
        + pair
        + "{{ '' if loop.last else '"
        + between
        + "' }}{% endfor %}"
    )


def template_source(reply="{{ m.content }}", *, listing=LISTING, guard="", opening=""):
    turn = "<|{{ m.role }}|>{% if m.role == 'assistant' %}" + reply + "</s>{% else %}{{ m.content }}{% endif %}"
    ending = "{% if add_generation_prompt %}<|assistant|>" + opening + "{% endif %}"
    # Jinja drops a line break that follows a block.
    return (listing + "{% for m in messages %}" + guard + turn + "{% endfor %}" + ending).replace("%}\n", "%}\n\n")


def after_content(calls, **options):
    return template_source(THINKING + "{{ m.content }}" + calls, **options)


_BARE_KEYS = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v.items() %}{{ k }}:{{ show(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ show(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_CHANNELS = (
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "{% if m.tool_calls %}{% set c = m.tool_calls[0] %} to=functions." + NAME + "<|channel|>commentary json<|message|>"
) + (JSON + "{% else %}<|channel|>final<|message|>{{ m.content }}{% endif %}")
_OBJECT = '{"name": "' + NAME + '", "arguments": ' + JSON
TAGS = each_call(
    "<tool_call>\n<function=" + NAME + ">\n"
    + each_argument("<parameter={{ k }}>\n" + TEXT_OR_JSON + "\n</parameter>\n") + "</function>\n</tool_call>",
    between="\n",
)  # fmt: skip
SOURCES = {
    "json in tags": after_content(each_call("<tool_call>\n" + _OBJECT + "}\n</tool_call>", between="\n")),
    "bare json": after_content(
        "{% for c in (m.tool_calls or [])[:1] %}" + _OBJECT.replace('"arguments"', '"parameters"') + "}{% endfor %}"
    ),
    "json list with ids": after_content(each_call(_OBJECT + ', "id": "{{ c.id }}"}', "[TOOL_CALLS][", ", ", "]")),
    "name, then json": after_content(each_call("[TOOL_CALLS]" + NAME + "[CALL_ID]{{ c.id }}[ARGS]" + JSON)),
    "name in the id": after_content(each_call("<|call|>{{ c.id }}<|args|>" + JSON + "<|done|>", "<|calls|>")),
    "tags": after_content(TAGS),
    "tags after an open think": template_source(
        "<think>\n{{ m.reasoning_content }}</think>\n\n{{ m.content }}" + TAGS, opening="<think>\n"
    ),
    "tags for keys": after_content(
        each_call("<call>" + NAME + each_argument("<key>{{ k }}</key><value>{{ v }}</value>") + "</call>")
    ),
    "tags with types": after_content(
        each_call(
            '<|invoke|> name="' + NAME + '">'
            + each_argument('<|arg|> name="{{ k }}" string="{{ v is string | tojson }}">' + TEXT_OR_JSON + "<|/arg|>")
            + "<|/invoke|>",
            "<calls>", "\n", "</calls>",
        )
    ),
    "python": after_content(
        each_call(NAME + "(" + each_argument("{{ k }}={{ v | pprint }}", ", ") + ")", "<|calls|>[", ", ", "]<|done|>")
    ),
    "bare keys": _BARE_KEYS + template_source(
        "{% if m.reasoning %}<|thought|>{{ m.reasoning }}<|/thought|>{% endif %}{{ m.content }}"
        + each_call("<|call|>call:" + NAME + "{{ show(c.function.arguments) }}<|done|>")
    ),
    "channels": template_source(_CHANNELS),
}  # fmt: skip
QUESTION = {"role": "user", "content": "Q"}


class Chat:
    """A template with a tokenizer in which all its `<|markers|>` are special tokens."""

    def __init__(self, source, more_tokens=(), **attributes):
        backend = byte_tokenizer()
        backend.add_special_tokens(sorted({*re.findall(r"<\|[\w/\"]+\|>|\[[A-Z_]+\]|</?think>", source), *more_tokens}))
        self.pretrained = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
        vars(self.pretrained).update(attributes)
        self.template = ChatTemplate(self.pretrained, source, [EOS])
        checkpoint = SimpleNamespace(vocab_size=len(self.pretrained), max_model_len=9999, eos_ids=lambda _: {EOS})
        checkpoint.pooling = None
        self.tokenizer = Tokenizer(checkpoint, self.pretrained)

    def output_format(self, tools, *choice):
        conversation = Conversation([QUESTION], ToolSet(tools, *choice))
        return conversation.output_format(conversation.render(self.template), self.template)

    def written(self, turn):
        """What the template itself writes for a turn, after the prompt and up to the end token."""
        render = self.pretrained.apply_chat_template
        prompt = render([QUESTION], tokenize=False, add_generation_prompt=True)
        return render([QUESTION, turn], tokenize=False).removeprefix(prompt).removesuffix("</s>")


chat_of = cache(lambda name: Chat(SOURCES[name]))


def parse(output, fragments, *, streamed=True):
    parser = ReplyParser(output, streamed=streamed)
    parts = [parser.add(fragment, last=number == len(fragments)) for number, fragment in enumerate(fragments, 1)]
    calls = join_parts(call for part in parts for call in part.tool_calls)
    reasoning, content = "".join(part.reasoning for part in parts), "".join(part.content for part in parts)
    return reasoning, content, [(call.name, call.arguments) for call in calls]


def function(name, parameters, **options):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **options}}


def assistant(content="", reasoning="", calls=()):
    turn = {"role": "assistant", "content": content}
    turn |= dict.fromkeys(["reasoning_content", "reasoning", "thinking"], reasoning) if reasoning else {}
    made = [
        {"id": f"call{n:05}", "function": {"name": name, "arguments": given}} for n, (name, given) in enumerate(calls)
    ]
    return turn | ({"tool_calls": made} if made else {})
