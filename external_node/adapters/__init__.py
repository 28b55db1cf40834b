"""An adapter for each external engine, which translates Baton's flags and requests into the engine's own."""

from external_node.adapters.interface import ExternalEngineAdapter
from external_node.adapters.llama_cpp import LlamaCppAdapter
from external_node.adapters.sglang import SGLangAdapter
from external_node.adapters.vllm import VllmAdapter

# In the order in which `auto` tries them.
ADAPTERS: dict[str, type[ExternalEngineAdapter]] = {
    adapter.backend: adapter for adapter in (LlamaCppAdapter, VllmAdapter, SGLangAdapter)
}
