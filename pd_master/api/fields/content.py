"""A message's content: a string, or a list of parts as OpenAI's chat and Responses APIs have them."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import PlainValidator

from pd_master.api.bodies import JsonBody
from pd_master.media.attachment import Attachment
from pd_master.media.placeholders import MEDIA_MARK

# The key that holds a part's text, by the part's type.
_TEXT_KEYS = dict.fromkeys(["text", "input_text", "output_text", "reasoning_text", "summary_text"], "text") | {
    "refusal": "refusal"
}
_KNOWN_KEYS = {"type", "text", "refusal", "image_url", "detail", "video_url", "audio_url", "input_audio"}
_EXAMPLES = {
    "image": '{"type": "image_url", "image_url": {"url": "data:..."}}',
    "video": '{"type": "video_url", "video_url": {"url": "data:..."}}',
    "audio": '{"type": "input_audio", "input_audio": {"data": "...", "format": "wav"}}',
    "text": '{"type": "text", "text": "..."}',
}


@dataclass(frozen=True)
class ContentParts:
    text: str  # `MEDIA_MARK` stands where each attachment goes
    attachments: tuple[Attachment, ...] = ()
    unknown_keys: frozenset[str] = frozenset()


def _parse_part(part: Any) -> str | Attachment:
    match part:
        case {"type": str(kind)} if isinstance(text := part.get(_TEXT_KEYS.get(kind)), str):
            return text
        case {"type": "image_url", "image_url": {"url": str(url)} as options}:
            return Attachment("image", url, options.get("detail") == "low")
        case {"type": "image_url" | "input_image", "image_url": str(url)}:
            return Attachment("image", url, part.get("detail") == "low")
        case {"type": "video_url", "video_url": {"url": str(url)} | str(url)}:
            return Attachment("video", url)
        case {"type": "audio_url", "audio_url": {"url": str(url)} | str(url)}:
            return Attachment("audio", url)
        case {"type": "input_audio", "input_audio": {"data": str(data)}}:
            return Attachment.of_base64("audio", data)
    kind = str(part.get("type")) if isinstance(part, dict) else ""
    example = next((example for name, example in _EXAMPLES.items() if name in kind), _EXAMPLES["text"])
    raise ValueError(f"a part must be like {example}")


def join_content(parts: list[str | Attachment], unknown_keys: frozenset[str] = frozenset()) -> ContentParts:
    """Joins a message's parts into one text. Adjacent text parts are separated by a newline."""
    texts = []
    for before, part in zip([None, *parts], parts, strict=False):
        texts.append(MEDIA_MARK if isinstance(part, Attachment) else "\n" * isinstance(before, str) + part)
    return ContentParts("".join(texts), tuple(part for part in parts if isinstance(part, Attachment)), unknown_keys)


def _parse_content(content: Any) -> ContentParts:
    if isinstance(content, ContentParts | str):
        return content if isinstance(content, ContentParts) else ContentParts(content)
    if not isinstance(content, list):
        raise ValueError("Input should be a string or a list of parts")
    parts = list(map(_parse_part, content))
    keys = frozenset(key for part in content for key, value in part.items() if value is not None)
    return join_content(parts, keys - _KNOWN_KEYS)


# The classes below validate nothing. They only describe the parts in the OpenAPI document.


class TextPart(JsonBody):
    type: Literal["text"]
    text: str


class MediaUrl(JsonBody):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"


class ImagePart(JsonBody):
    type: Literal["image_url"]
    image_url: MediaUrl


class VideoPart(JsonBody):
    type: Literal["video_url"]
    video_url: MediaUrl


class InputAudio(JsonBody):
    data: str
    format: str = "wav"


class AudioPart(JsonBody):
    type: Literal["input_audio"]
    input_audio: InputAudio


Content = Annotated[
    ContentParts,
    PlainValidator(_parse_content, json_schema_input_type=str | list[TextPart | ImagePart | VideoPart | AudioPart]),
]
