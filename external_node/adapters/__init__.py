"""One file for each engine."""

from external_node.adapters.interface import Adapter
from external_node.adapters.llama_cpp import LlamaCpp
from external_node.adapters.sglang import SGLang
from external_node.adapters.vllm import Vllm

# In the order in which `auto` tries them.
ADAPTERS: dict[str, type[Adapter]] = {adapter.backend: adapter for adapter in (LlamaCpp, Vllm, SGLang)}
