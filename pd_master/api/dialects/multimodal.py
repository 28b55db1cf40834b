"""LightLLM's way of sending files beside a plain prompt."""

from typing import Literal

from pydantic import Field, PrivateAttr

from pd_master.api.bodies import Schema
from pd_master.media.attachment import Attachment, Kind
from pd_master.prompt import Prompt
from pd_master.service import Service


class File(Schema):
    type: Literal["base64", "url"]
    data: str


class Files(Schema):
    images: list[File] = Field(default=[], fail_fast=True)
    audios: list[File] = Field(default=[], fail_fast=True)


class WithFiles(Schema):
    multimodal_params: Files = Files()
    _attachments: list[tuple[str, Attachment]] = PrivateAttr()

    def model_post_init(self, _: object) -> None:
        lists: dict[Kind, list[File]] = {"image": self.multimodal_params.images, "audio": self.multimodal_params.audios}
        self._attachments = [
            (
                "multimodal_params",
                Attachment(kind, file.data) if file.type == "url" else Attachment.of_base64(kind, file.data),
            )
            for kind, files in lists.items()
            for file in files
        ]

    def attachments(self) -> list[tuple[str, Attachment]]:
        return self._attachments

    def prompt_of(self, text: str, field: str, service: Service, *, add_special_tokens: bool) -> Prompt:
        """The files go where the text has the model's placeholder, or before it if it has none."""
        if (placer := service.placer([attachment for _, attachment in self._attachments])) is None:
            return Prompt(service.tokenizer.encode(text, field, add_special_tokens=add_special_tokens))
        if placer.placeholder not in text:
            text = placer.placeholder * len(placer.media) + text
        return placer.prompt(text, field, add_special_tokens=add_special_tokens)
