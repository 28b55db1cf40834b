"""A GGUF file's metadata, with a record of what has been read, so that the rest can be refused."""

from typing import Any

from baton_common.errors import UnsupportedModel

# These describe the file or its vocabulary, or are the notes of those who quantized it.
_NOT_OF_THE_MODEL = "GGUF.", "general.", "split.", "tokenizer.", "quantize.", "mradermacher."
# Each of these only sizes a tensor that is checked by itself, or matters only to images or to another key.
_INERT = (
    "vocab_size",
    "tensor_data_layout",
    "feed_forward_length",
    "expert_used_count",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "ssm.",
    "n_deepstack_layers",
    "rope.dimension_sections",
    "rope.scaling.original_context_length",
    "rope.scaling.finetuned",
)
_REQUIRED = object()


class ModelKeys:
    """The keys go by their names without the architecture, such as `block_count`."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        self._metadata, self._prefix = metadata, f"{metadata['general.architecture']}."
        self._read: set[str] = set()

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """The value, which must be the same for all layers."""
        if not isinstance(value := self.raw(key, default), list):
            return value
        if len(set(value)) != 1:
            raise refusal(key, value)
        return value[0]

    def raw(self, key: str, default: Any = _REQUIRED) -> Any:
        self._read.add(name := self._prefix + key)
        if (value := self._metadata.get(name, default)) is _REQUIRED:
            raise UnsupportedModel(f"it has no {name}")
        return value

    def per_layer(self, key: str, count: int, default: Any = _REQUIRED) -> list[Any]:
        if not isinstance(value := self.raw(key, default), list):
            return [value] * count
        if len(value) < count:
            raise refusal(key, value)
        return value[:count]

    def renamed(self, names: dict[str, str]) -> dict[str, Any]:
        return {name: self.get(key) for key, name in names.items()}

    def require(self, key: str, *implemented: Any) -> Any:
        """The first of those values is the default."""
        if (value := self.get(key, implemented[0])) not in implemented:
            raise refusal(key, value)
        return value

    def refuse_unread(self) -> None:
        harmless = (*_NOT_OF_THE_MODEL, *(self._prefix + key for key in _INERT))
        for name in self._metadata:
            if name not in self._read and not name.startswith(harmless):
                raise UnsupportedModel(f"Baton does not implement its key {name}")


def refusal(key: str, value: Any) -> UnsupportedModel:
    return UnsupportedModel(f"Baton does not implement {key}={value}")
