"""The models that a master serves, and which of them a request means."""

from collections.abc import Iterator
from dataclasses import dataclass

from pd_master.errors import RequestError
from pd_master.serving.input_processor import InputProcessor
from pd_master.serving.service import GenerationService


@dataclass(frozen=True)
class ServedModel:
    processor: InputProcessor
    service: GenerationService


class ServedModels:
    def __init__(self, models: list[ServedModel]) -> None:
        self._models = models

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    @property
    def takes_media(self) -> bool:
        return any(model.processor.takes_media for model in self)

    @property
    def max_model_len(self) -> int:
        return max(model.processor.tokenizer.max_model_len for model in self)

    def named(self, name: str | None) -> ServedModel:
        """A request that names no model means the first. An adapter's name means its base model."""
        for model in self:
            if name is None or name in model.processor.names:
                return model
        names = " or ".join(each for model in self for each in model.processor.names)
        raise RequestError(404, "model_not_found", f"model: this server runs {names}, not {name!r:.200}", "model")
