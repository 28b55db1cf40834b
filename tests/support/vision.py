"""The towers and processors of the small Qwen and Gemma checkpoints, and one question with two pictures and a video.

The processors of `transformers` for video, and so those for whole prompts, need torchvision. So the oracle's prompt is
written out here, and all its pixels come from the PIL processors for pictures.
"""

import inspect
import json
import re
from functools import cache, partial
from io import BytesIO

import av
import numpy as np
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.support import media, models

NAMES = ["gemma3-vision", "gemma4-clipped", "gemma4-vision", "gemma4-unified"]
NAMES += ["qwen3-vl", "qwen3-vl-moe", "qwen3.5-vision", "qwen3.5-moe-vision"]

_SIZES = {"hidden_size": 36, "intermediate_size": 50, "patch_size": 4}
QWEN = _SIZES | {"depth": 3, "num_heads": 3, "out_hidden_size": 72, "num_position_embeddings": 49}
_SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 3}
SIGLIP = _SIZES | {"image_size": 32, "vision_use_head": False}
GEMMA_4 = _SIZES | {"num_key_value_heads": 3, "head_dim": 20, "position_embedding_size": 420}
GEMMA_4_UNIFIED = {"patch_size": 4, "mm_embed_dim": 44, "output_proj_dims": 44, "mm_posemb_size": 140}

# Before a picture, after it, within it, and within a video's frame.
_TOKENS = {
    "gemma3": ("<start_of_image>", "<end_of_image>", "<image_soft_token>", "<unused>"),
    "gemma4": ("<|image>", "<image|>", "<|image|>", "<|video|>"),
    "qwen3": ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
}
START, END, IMAGE, VIDEO, VOCAB_SIZE = range(models.VOCAB_SIZE, models.VOCAB_SIZE + 5)
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
_QWEN_PATCHES = {"patch_size": 4, "temporal_patch_size": 2, "merge_size": 2}
_QWEN_VIDEO = _QWEN_PATCHES | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_QWEN_VIDEO_AREA = 5000  # of all frames together

PICTURES = media.noise(301, 170), media.noise(11, 38, seed=1)  # Qwen scales one down and the other up
_TEXTS = "Do", "and", "differ from", "in any way that you can tell me about?"


def family_of(model_type):
    return model_type.split("_")[0]


def token_ids(model_type):
    names = {
        "gemma3": ("boi_token_index", "eoi_token_index", "image_token_index"),
        "gemma4": ("boi_token_id", "eoi_token_id", "image_token_id", "video_token_id"),
        "qwen3": ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"),
    }
    return dict(zip(names[family_of(model_type)], (START, END, IMAGE, VIDEO), strict=False))


def image_processor(model_type, **changes):
    if model_type == "gemma3":
        return hf.Gemma3ImageProcessorPil(size={"height": 32, "width": 32}, **_COLOURS)
    if model_type.startswith("gemma4"):
        # A unified model takes each token's pixels as one patch.
        patches = {"patch_size": 12, "pooling_kernel_size": 1} if "unified" in model_type else {"patch_size": 4}
        return hf.Gemma4ImageProcessorPil(**patches | {"max_soft_tokens": 140} | changes)
    area = {"size": {"shortest_edge": 700, "longest_edge": 3000}}
    return hf.Qwen2VLImageProcessorPil(**_QWEN_PATCHES | _COLOURS | area | changes)


def save_with_processor(model, folder):
    """With the files and the layout in which each family is published."""
    kind = model.config.model_type
    start, end, image, _ = tokens = _TOKENS[family_of(kind)]
    tokenizer = models.byte_tokenizer()
    tokenizer.add_special_tokens(list(tokens))
    placeholder = {"gemma3": start, "gemma4": image, "qwen3": start + image + end}[family_of(kind)]
    template = "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{% for part in m.content %}"
    template += "{{ '" + placeholder + "' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
    # `transformers` cannot take a placeholder that the model has sampled, so this lets token 0 stand for it.
    table = model.get_input_embeddings().weight.data
    table[[IMAGE, VIDEO]] = table[0].clone()
    models.save(model, folder, tokenizer, template)
    if kind.startswith("gemma4"):
        options = image_processor("gemma4").to_dict()
        parts = {"image_processor": options, "video_processor": options | {"max_soft_tokens": 70}}
        (folder / "processor_config.json").write_text(json.dumps(parts))
    else:
        image_processor(kind).save_pretrained(folder)
    if kind.startswith("qwen3"):
        options = _QWEN_VIDEO | {"size": {"shortest_edge": 400, "longest_edge": _QWEN_VIDEO_AREA}}
        (folder / "video_preprocessor_config.json").write_text(json.dumps(options))
    if kind == "gemma3":
        published = partial(re.sub, r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.")
        rewrite_tensors(folder, lambda tensors: {published(name): tensor for name, tensor in tensors.items()})
    if kind == "qwen3_vl_moe":
        stacks = {name: stack.mT.contiguous() for name, stack in model.state_dict().items() if ".experts." in name}
        rewrite_tensors(folder, lambda tensors: tensors | stacks)
    return folder


def rewrite_tensors(folder, change):
    file = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(file).items()}), file, {"format": "pt"})


@cache
def film():
    """Three frames, a second apart, so that all are taken and Qwen must repeat the last."""
    return media.film([media.noise(64, 48, seed) for seed in (2, 3, 4)], rate=1)


def frames():
    with av.open(BytesIO(film())) as container:
        return [frame.to_image() for frame in container.decode(video=0)]


def question():
    files = media.image_part(PICTURES[0]), media.video_part(film()), media.image_part(PICTURES[1])
    return media.asking(*(part for pair in zip(_TEXTS, files, strict=False) for part in pair), _TEXTS[-1])


def oracle_inputs(folder):
    kind = hf.AutoConfig.from_pretrained(folder).model_type
    build = {"gemma3": _gemma3_inputs, "gemma4": _gemma4_inputs, "qwen3": _qwen_inputs}[family_of(kind)]
    (first, second), video, inputs = build(kind)
    pieces = zip(_TEXTS, (first, video, second, []), strict=True)
    ids = torch.tensor([[models.BOS, *b"<user>", *(each for text, file in pieces for each in (*text.encode(), *file))]])
    name = "token_type_ids" if kind == "gemma3" else "mm_token_type_ids"
    return inputs | {"input_ids": ids, name: (ids == IMAGE) + 2 * (ids == VIDEO)}


def _run(token, count):
    return [START, *[token] * int(count), END]


def _gemma3_inputs(kind):
    picture = [*b"\n\n", *_run(IMAGE, 16), *b"\n\n"]
    video = [each for second in range(3) for each in (*b"00:0%d" % second, *picture)]
    pixels = image_processor(kind)([PICTURES[0], *frames(), PICTURES[1]], return_tensors="pt")["pixel_values"]
    return (picture, picture), video, {"pixel_values": pixels}


def _gemma4_inputs(kind):
    pictures = image_processor(kind)(list(PICTURES), return_tensors="pt")
    stills = image_processor(kind, max_soft_tokens=70)(frames(), return_tensors="pt")
    counts = enumerate(stills["num_soft_tokens_per_image"])
    video = [each for second, count in counts for each in (*b" 00:0%d " % second, *_run(VIDEO, count))][1:]
    inputs = {name: pictures[name] for name in ("pixel_values", "image_position_ids")}
    video_inputs = {"pixel_values_videos": stills["pixel_values"], "video_position_ids": stills["image_position_ids"]}
    if "num_frames_per_video" in inspect.signature(hf.Gemma4Model.get_video_features).parameters:
        inputs |= video_inputs | {"num_frames_per_video": torch.tensor([3])}
    else:  # an older `transformers` has an axis for the videos
        inputs |= {name: value[None] for name, value in video_inputs.items()}
    return [_run(IMAGE, count) for count in pictures["num_soft_tokens_per_image"]], video, inputs


def _qwen_inputs(kind):
    pictures = dict(image_processor(kind)(list(PICTURES), return_tensors="pt"))
    area = {"shortest_edge": 1, "longest_edge": _QWEN_VIDEO_AREA // 4}
    stills = image_processor(kind, **_QWEN_VIDEO, size=area)(frames(), return_tensors="np")
    _, rows, columns = stills["image_grid_thw"][0]
    patches = stills["pixel_values"].reshape(3, rows * columns, 3, 2, 16)[:, :, :, 0]  # [frames, patches, colours, 16]
    pairs = np.stack([patches[[0, 2]], patches[[1, 2]]], axis=3).reshape(2 * rows * columns, -1)
    video = [each for time in (b"<0.5 seconds>", b"<2.0 seconds>") for each in (*time, *_run(VIDEO, len(pairs) // 8))]
    inputs = {"pixel_values_videos": torch.tensor(pairs), "video_grid_thw": torch.tensor([[2, rows, columns]])}
    return [_run(IMAGE, grid.prod() // 4) for grid in pictures["image_grid_thw"]], video, pictures | inputs
