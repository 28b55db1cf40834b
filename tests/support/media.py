"""Images, videos and audio that the tests make, and the content parts that carry them."""

import base64
import wave
from io import BytesIO

import av
import numpy as np
from PIL import Image, ImageDraw


def noise(width, height, seed=0):
    """Returns an image of large random blotches, which survive resizing."""
    small = np.random.default_rng(seed).integers(0, 256, (9, 9, 3), np.uint8)
    return Image.fromarray(small).resize((width, height), Image.Resampling.BICUBIC)


def drawing(shape, colour, size=(400, 200), shift=0):
    image, (x, y) = Image.new("RGB", size, "white"), (size[0] // 2 + shift, size[1] // 2)
    getattr(ImageDraw.Draw(image), shape)((x - 70, y - 70, x + 70, y + 70), fill=colour)
    return image


def saved(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def film(images, container="mp4", codec="libx264", rate=10, rotation=0, mirrored=False, times=(), **options):
    with av.open(file := BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate, options)
        (stream.width, stream.height), stream.pix_fmt = images[0].size, "yuv420p"
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        frames = list(map(av.VideoFrame.from_image, images))
        for frame, time in zip(frames, times, strict=False):
            frame.pts = time
        for frame in [*frames, None]:
            output.mux(stream.encode(frame))
    return file.getvalue()


def chirp(seconds, rate=16000, pitch=300):
    time = np.arange(round(seconds * rate)) / rate
    return (12000 * np.sin(2 * np.pi * pitch * time * (1 + time))).astype(np.int16)


def wav(samples, rate=16000):
    with wave.open(file := BytesIO(), "wb") as output:
        output.setparams((samples.shape[1] if samples.ndim == 2 else 1, 2, rate, 0, "NONE", ""))
        output.writeframes(samples.tobytes())
    return file.getvalue()


def data_url(data):
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def image_part(image, **options):
    data = saved(image) if isinstance(image, Image.Image) else image
    return {"type": "image_url", "image_url": {"url": data if isinstance(data, str) else data_url(data), **options}}


def video_part(data):
    return {"type": "video_url", "video_url": {"url": data_url(data)}}


def audio_part(data):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": "wav"}}


def asking(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]
