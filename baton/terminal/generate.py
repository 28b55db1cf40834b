"""`baton generate` with one prompt."""

from baton import AsyncLLM, Options
from baton.client.options import Messages
from baton.terminal.text import cut_off, warn, write


async def generate_one(llm: AsyncLLM, prompt: str | Messages, options: Options) -> None:
    stream = llm.stream(prompt, **options)
    async for text in stream:
        write(text)
    write("\n")
    if stream.result.finish_reason == "length":
        warn(cut_off(stream.result.completion_tokens))
    elif not stream.result.text and isinstance(prompt, str):
        warn("The model added nothing to the prompt; with --chat it answers it.")
