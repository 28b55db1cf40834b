"""What a scripted model says after each cue: calls and reasoning, with markers as special tokens and spelled out."""

from tests.support.models import EOS

RECITALS = {
    "1": [
        *("Let me", " look.\n", "<tool_call>", '\n{"name": "wea', 'ther", "arguments": {"city": "Zü'),
        *('rich </tool_call>"}', "}\n", "</tool_call>", "\n<tool_"),
        *('call>\n{"arguments": {"offset": 1.50}, ', '"name": "clock"}\n</to', "ol_call>\n"),
    ],
    "2": ["<think>", "\nIs it", " so?\n", "</th", "ink>\n", "\nYes", ", it is."],
    "3": ["Hm.", "</think>", "\n\n<tool_call>\n", '{"name": "clock"}'],
    "4": ['<tool_call>{"name": "nobody"}</tool_call>', " <tool_call>{oops}"],
    "6": ['<tool_call>{"name": "files__patch", ', '"arguments": {"input": "a\\n', 'b"}}'],
    "5": ["\n\nIs", " it so?\n</", "think>Yes, it is."],
}
TWO_CALLS = [("weather", '{"city": "Zürich </tool_call>"}'), ("clock", '{"offset": 1.50}')]
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 30}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}{{ ending }}{# may <think> #}"
HURRY = {ord('"'): 5, ord("}"): 5, EOS: 5}
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
