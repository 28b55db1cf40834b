"""Baton, an OpenAI-compatible LLM server with prefill/decode disaggregation.

    with baton.LLM("HuggingFaceTB/SmolLM2-360M-Instruct") as llm:
        print(llm.chat("Why is the sky blue?").text)

The names in `__all__` are public, and every submodule is internal.
"""

from baton.client.async_llm import AsyncLLM, AsyncStream
from baton.client.errors import BatonError
from baton.client.llm import LLM, Stream
from baton.client.options import Options
from baton.client.results import Result, Stats

__all__ = ["LLM", "AsyncLLM", "AsyncStream", "BatonError", "Options", "Result", "Stats", "Stream"]
__version__ = "0.1.0"
