"""Decoding of images, video and audio, in the formats that people save them in."""

import base64
import random
import sys
from contextlib import suppress
from io import BytesIO

import av
import numpy as np
import pytest
from PIL import Image

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.protocol.encoder_inputs import read_tile
from baton_common.settings import MasterSettings, ModelSettings
from pd_master.errors import RequestError
from pd_master.media import loader
from pd_master.media.attachment import Attachment, MediaError
from pd_master.media.audio_video import load_audio, load_video
from pd_master.media.fetcher import MediaFetcher
from pd_master.media.images import load_image
from tests.support import media
from tests.support.families import load_processor

IMAGE = media.noise(48, 32)
GREY = IMAGE.convert("L")


def distance(image, other):
    return np.abs(np.asarray(image.convert("RGB"), float) - np.asarray(other.convert("RGB"))).mean()


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *(("PNG", mode) for mode in ("RGB", "RGBA", "P", "L", "LA", "1")),
        *(("JPEG", mode) for mode in ("RGB", "L", "CMYK", "YCbCr")),
        *(("WEBP", mode) for mode in ("RGB", "RGBA")),
        *(("GIF", mode) for mode in ("P", "L")),
    ],
)
def test_any_colour_mode_opens_as_it_looks(kind, mode):
    original = IMAGE.convert(mode)
    opened = load_image(media.saved(original, kind, quality=100, lossless=True, subsampling=0))
    assert opened.mode == "RGB"
    assert distance(opened, original) < 2


def test_sixteen_bits_of_grey_are_scaled_and_not_clipped():
    assert distance(load_image(media.saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257))), GREY) == 0


@pytest.mark.parametrize(
    ("kind", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("PNG", "P"), ("GIF", "P"), ("WEBP", "RGBA")]
)
def test_what_is_transparent_is_white(kind, mode):
    options = {"transparency": 0} if mode == "P" else {}
    assert load_image(media.saved(Image.new(mode, (4, 4)), kind, **options)).getpixel((1, 1)) == (255, 255, 255)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_an_image_that_was_taken_sideways_stands_upright(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = media.saved(
        IMAGE.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, quality=100, subsampling=0, lossless=True
    )
    assert distance(load_image(sideways), IMAGE) < 2


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "MPO"])
def test_of_several_frames_the_first_is_taken(kind):
    data = media.saved(GREY.convert("RGB"), kind, save_all=True, append_images=[IMAGE], quality=100, lossless=True)
    assert distance(load_image(data), GREY) < 2


@pytest.mark.parametrize("size", [(1, 1), (300, 170), (170, 300), (192, 192), (500, 3), (2, 900), (96, 33), (97, 65)])
def test_tiles_are_those_of_transformers(size, family):
    image, checkpoint = media.noise(*size), Checkpoint(ModelSettings(str(family("smolvlm"))))
    processed = loader.MediaLoader(checkpoint, MasterSettings(), str).processor(
        Attachment("image", ""), media.saved(image)
    )
    processor = load_processor("smolvlm", family("smolvlm"))
    expected = processor(text="<image>", images=[image], add_special_tokens=False, return_tensors="np")
    assert processed.text == processor.decode(expected["input_ids"][0])
    tiles = np.array([read_tile(base64.b64decode(tile)) for tile in processed.inputs])
    np.testing.assert_allclose(tiles, expected["pixel_values"][0].transpose(0, 2, 3, 1).reshape(tiles.shape), atol=1e-5)


def square(side):
    return lambda size, count: (side, side)


def fading(count):
    """Each frame's grey is twice its number."""
    return [Image.new("RGB", (64, 48), (2 * number,) * 3) for number in range(count)]


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("mp4", "libx264", {"g": "25", "bf": "3"}),
        ("mp4", "libx264", {"g": "1000", "sc_threshold": "0"}),
        ("mov", "mpeg4", {}),
        ("webm", "libvpx-vp9", {"g": "30"}),
        ("matroska", "libx264", {"g": "7"}),
        ("avi", "mpeg4", {}),
    ],
)
def test_a_video_gives_a_frame_a_second_from_the_middle_of_each(container, codec, options):
    frames, duration_s = load_video(media.film(fading(100), container, codec, **options), 16, square(8))
    assert duration_s == pytest.approx(10)
    assert [time_s for time_s, _ in frames] == pytest.approx(np.arange(0.5, 10))
    assert [frame.getpixel((4, 4))[0] for _, frame in frames] == pytest.approx(np.arange(10, 200, 20), abs=4)


@pytest.mark.parametrize(("length", "most", "taken"), [(1, 16, 1), (3, 16, 3), (9, 16, 4), (100, 5, 5)])
def test_short_and_long_videos(length, most, taken):
    assert len(load_video(media.film(fading(length)), most, square(8)).frames) == taken


def test_a_video_whose_rate_varies_is_sampled_by_its_times():
    data = media.film(fading(70), times=[*range(60), *range(60, 660, 60)])
    assert [time_s for time_s, _ in load_video(data, 4, square(8)).frames] == pytest.approx([6, 24, 36, 54])


@pytest.mark.parametrize(
    ("stored", "rotation", "mirrored"),
    [("ROTATE_90", -90, False), ("FLIP_LEFT_RIGHT", 0, True), ("TRANSPOSE", -90, True)],
)
def test_a_video_that_was_filmed_sideways_or_mirrored_is_put_right(stored, rotation, mirrored):
    data = media.film([IMAGE.transpose(Image.Transpose[stored])], rotation=rotation, mirrored=mirrored, crf="1")
    assert distance(load_video(data, 1, square(32)).frames[0][1], IMAGE.resize((32, 32))) < 15


def test_a_video_with_enormous_frames_is_refused():
    with pytest.raises(MediaError, match=r"pixels|damaged"):
        load_video(media.film([Image.new("RGB", (4096, 4096))], codec="mpeg4"), 4, square(8))


def encoded(samples, container, codec):
    with av.open(file := BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, 48000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.rate = 48000
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


@pytest.mark.parametrize("way", ["wav", "stereo", "mp3 libmp3lame", "flac flac", "ogg libopus", "wav pcm_s24le"])
def test_audio_is_one_channel_at_the_models_rate(way):
    if " " in way:
        data = encoded(media.chirp(1, 48000), *way.split())
    else:
        data = media.wav(np.stack([media.chirp(1, 44100)] * (1 + (way == "stereo")), axis=1), 44100)
    samples, expected = load_audio(data, 16000, 30), media.chirp(1) / 32768
    assert len(samples) == pytest.approx(16000, abs=500)
    assert np.abs(samples[:15000] - expected[:15000]).mean() < 0.03


@pytest.mark.parametrize(
    ("seconds", "complaint"), [(3.5, "longer than the 3 seconds"), (0.01, "too short"), (0, "too short")]
)
def test_audio_is_never_truncated_silently(seconds, complaint, family):
    processor = loader.MediaLoader(
        Checkpoint(ModelSettings(str(family("qwen2-audio")))), MasterSettings(), str
    ).processor
    with pytest.raises(MediaError, match=complaint):
        processor(Attachment("audio", ""), media.wav(media.chirp(seconds)))


def test_mp3_files_that_were_joined_and_padded_are_decoded_whole():
    part = encoded(media.chirp(1, 48000), "mp3", "libmp3lame")
    assert len(load_audio(part + part + bytes(2000), 16000, 30)) == pytest.approx(32000, abs=2000)


def test_webp_has_a_lower_limit():
    with pytest.raises(MediaError, match="5001 x 5000 pixels"):
        load_image(media.saved(Image.new("RGB", (5001, 5000)), "WEBP", lossless=True, method=0))


def test_without_pyav_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(MediaError, match=r"baton-serve\[video\]"):
        load_video(b"", 4, square(8))


def test_a_damaged_file_opens_or_is_refused_and_raises_nothing_else():
    openers = [(load_image, media.saved(IMAGE, kind)) for kind in ("PNG", "JPEG", "WEBP", "GIF")]
    openers += [
        (lambda data: load_video(data, 4, square(8)), media.film(fading(12), kind)) for kind in ("mp4", "matroska")
    ]
    openers += [(lambda data: load_audio(data, 16000, 3), media.wav(media.chirp(0.01)))]
    chance, refusals = random.Random(0), 0
    for opener, whole in openers * 60:
        data = bytearray(whole[: chance.choice([len(whole), chance.randrange(len(whole))]) + 1])
        for _ in range(4):
            data[chance.randrange(len(data))] = chance.randrange(256)
        refusals += 1
        with suppress(MediaError):
            opener(bytes(data))
            refusals -= 1
    assert 0 < refusals < len(openers) * 60


@pytest.mark.parametrize(
    "encode",
    [
        base64.encodebytes,
        base64.urlsafe_b64encode,
        lambda data: base64.b64encode(data).rstrip(b"=").replace(b"+", b"%2B"),
    ],
)
async def test_base_64_as_clients_write_it(encode):
    data = random.Random(0).randbytes(1_000_001)
    assert await MediaFetcher(None).read(f"DATA:image/png;charset=utf-8;BASE64,{encode(data).decode()}") == data


async def test_a_data_url_without_base_64():
    assert await MediaFetcher(None).read("data:image/png,%89PNG") == b"\x89PNG"


@pytest.mark.parametrize("entry", ["https://example.com", "*.example.com", "example.com:port"])
def test_the_flag_takes_only_hosts(entry):
    with pytest.raises(SetupError, match="takes hosts"):
        MediaFetcher(f"example.org, {entry}")


async def test_files_are_held_only_for_their_request_and_within_a_limit(family, monkeypatch):
    monkeypatch.setattr(loader, "_MAX_HELD_BYTES", 1000)
    files = loader.MediaLoader(Checkpoint(ModelSettings(str(family("smolvlm")))), MasterSettings(), str)
    first, second = ([("field", Attachment("image", media.data_url(media.saved(IMAGE))))] for _ in range(2))
    async with files.load(first):
        with pytest.raises(RequestError) as refusal:
            await files.load(second).__aenter__()
        assert refusal.value.status == 429
    async with files.load(second):
        assert [bool(each[0][1].processed.inputs) for each in (first, second)] == [False, True]
