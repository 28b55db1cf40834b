"""A unified node whose engine is another project's server: llama.cpp, vLLM or SGLang."""
