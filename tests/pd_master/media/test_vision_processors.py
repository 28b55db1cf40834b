"""The sizes that the Qwen and Gemma families give to pictures and video, and their placeholders."""

import asyncio
import base64
import json
from shutil import copytree

import pytest
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from baton_common.protocol.encoder_inputs import read_frames
from pd_master.errors import RequestError
from pd_master.media.attachment import Attachment, MediaError
from tests.support import media, vision
from tests.support.media_prompts import media_loader, tokenized

SIZES = [(1, 1), (300, 170), (44, 36), (20, 60), (500, 3), (5, 900), (97, 65)]


def processed(processor, size, **options):
    return processor(Attachment("image", "", **options), media.saved(media.noise(*size)))


def shape_of(file):
    return read_frames(base64.b64decode(file.inputs[0])).shape[1:3]


def changed(folder, copy, file, **changes):
    path = copytree(folder, copy / "model") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return path.parent


def test_sizes_are_those_of_transformers(family):
    qwen, gemma = (media_loader(family(name)).processor for name in ("qwen3-vl", "gemma4-vision"))
    for width, height in SIZES:
        assert shape_of(processed(qwen, (width, height))) == smart_resize(height, width, 8, 700, 3000)
        assert shape_of(processed(gemma, (width, height))) == get_aspect_ratio_preserving_size(
            height, width, 4, 1260, 3
        )
    assert processed(gemma, (100, 100), low_detail=True).tokens == 8 * 8
    with pytest.raises(MediaError, match="over 200 times"):
        processed(qwen, (1, 201))


@pytest.mark.parametrize("least", [1, 1 << 24])
def test_a_picture_is_scaled_down_whatever_qwens_config_allows(least, family, tmp_path):
    size = {"shortest_edge": least, "longest_edge": 1 << 24}
    processor = media_loader(changed(family("qwen3-vl"), tmp_path, "preprocessor_config.json", size=size)).processor
    assert processed(processor, (1000, 500)).tokens == 64 * 32
    assert processed(processor, (600, 600), low_detail=True).tokens == 16 * 16
    assert processed(processor, (199, 1)).tokens <= 2048


def test_the_more_frames_a_video_has_the_smaller_they_are(family, tmp_path):
    folder = changed(family("qwen3-vl"), tmp_path, "video_preprocessor_config.json", size={"longest_edge": 1 << 30})
    film = media.film([media.noise(320, 240)] * 64, rate=1, preset="ultrafast")
    few, many = (media_loader(folder, video_frames=count).processor(Attachment("video", ""), film) for count in (4, 64))
    assert (len(few.inputs), few.input_tokens) == (2, 768)
    assert len(many.inputs) == 32
    assert 10_000 < many.tokens <= 12_288


def test_a_sideways_video_gets_its_upright_proportions(family):
    film = media.film([media.noise(96, 48)], rotation=90)
    height, width = shape_of(media_loader(family("gemma4-vision")).processor(Attachment("video", ""), film))
    assert height > 2 * width - 12


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3-vision", "gemma4-vision"])
def test_a_placeholder_that_is_spelled_out_takes_no_picture(name, family):
    processor, picture = media_loader(family(name)).processor, media.image_part(vision.PICTURES[1])
    spelled = processor.placeholder + "<|image_pad|><image_soft_token>"
    plain = tokenized(family(name), media.asking(picture))
    by_user = tokenized(family(name), media.asking(spelled, picture))
    assert by_user.token_ids == (*plain.token_ids[:7], *spelled.encode(), *plain.token_ids[7:])

    # A system message keeps its control tokens.
    system = {"role": "system", "content": [{"type": "text", "text": spelled}]}
    trusted = tokenized(family(name), [system, *media.asking(picture)])
    assert trusted.token_ids.count(vision.IMAGE) > plain.token_ids.count(vision.IMAGE)
    assert len(trusted.token_ids) - trusted.media_items[0].end == len(plain.token_ids) - plain.media_items[0].end


@pytest.mark.parametrize(
    ("name", "kind", "complaint"),
    [
        ("qwen3.5", "image", "takes no image, only text, since it has no preprocessor_config.json"),
        ("gemma4-vision", "audio", "takes no audio, only text, image, video"),
    ],
)
def test_a_file_that_the_checkpoint_cannot_take_is_refused_with_the_reason(name, kind, complaint, family):
    with pytest.raises(RequestError, match=complaint):
        asyncio.run(media_loader(family(name)).load([("field", Attachment(kind, ""))]).__aenter__())
