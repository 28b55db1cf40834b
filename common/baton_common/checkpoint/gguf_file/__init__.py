"""Describes a GGUF file in the small files of a model's folder, so that nothing else needs to know the format.

Reading the file's metadata takes seconds, so the folder is kept in the cache.
"""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash

from baton_common.checkpoint.gguf_file.names import files_of, parts_of
from baton_common.errors import SetupError, first_line
from baton_common.system import disk_cache

_MAGIC = b"GGUF"


def folder_for(file: Path, cache_folder: Path) -> Path:
    try:
        with file.open("rb") as stream:
            if stream.read(len(_MAGIC)) != _MAGIC:
                raise SetupError(f"{file} is not a GGUF file; a model in another format is named by its folder.")
    except OSError as error:
        raise SetupError(f"Cannot read {file}: {error.strerror}.") from error
    code = disk_cache.checksum(Path(__file__).parent.glob("*.py"), version("tokenizers"))
    # A master would take minutes to hash the other parts, and needs only their headers.
    others = [(part.name, part.stat().st_size, part.stat().st_mtime_ns) for part in files_of(file)[1:]]
    name = xxhash.xxh3_128_hexdigest(f"{disk_cache.file_digest(file, cache_folder)} {others} {code}".encode())
    folder = cache_folder / "gguf" / name
    with disk_cache.verified_folder(folder) as intact:
        if not intact:
            for part, content in _describe(file).items():
                (folder / f"{part}.json").write_text(json.dumps(content))
    return folder


def _describe(file: Path) -> dict[str, Any]:
    import gguf

    from baton_common.checkpoint.gguf_file.footprint import describe_footprint
    from baton_common.checkpoint.gguf_file.model import describe_model
    from baton_common.checkpoint.gguf_file.vocabulary import describe_vocabulary

    try:
        reader = gguf.GGUFReader(file)
        if reader.byte_order != "I":
            raise SetupError("its byte order is not this machine's")
        metadata = {key: field.contents() for key, field in reader.fields.items()}
        if metadata.get("split.no"):
            raise SetupError("it is a later part of several; name the first")
        parts = [reader.tensors, *(gguf.GGUFReader(part).tensors for part in _other_parts(file, metadata))]
        footprint = describe_footprint(metadata, [tensor for part in parts for tensor in part])
        return describe_model(metadata, parts) | describe_vocabulary(metadata) | {"footprint": footprint}
    except SetupError as error:
        raise SetupError(f"Cannot use {file}: {error}.") from error
    except KeyError as error:
        raise SetupError(f"Cannot use {file}: it has no {error.args[0]}.") from error
    except Exception as error:  # `gguf` and `tokenizers` raise many unrelated types
        raise SetupError(f"Cannot read {file} ({first_line(error)}); is it whole?") from error


def _other_parts(file: Path, metadata: dict[str, Any]) -> list[Path]:
    if (count := metadata.get("split.count", 1)) <= 1:
        return []
    parts = [file.with_name(name) for name in parts_of(file.name)]
    if len(parts) != count:
        raise SetupError(f"it is one part of several, so its name must end in -00001-of-{count:05}.gguf")
    if missing := next((part for part in parts if not part.is_file()), None):
        raise SetupError(f"its part {missing.name} is missing")
    return parts[1:]
