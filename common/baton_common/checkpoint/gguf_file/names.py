"""What the names of GGUF files say: which are parts of one model, and how each is quantized."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from baton_common.errors import SetupError

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_TAG = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d|BF16|FP?(?:16|32)|(?:MX|NV)FP4)\w*")


def parts_of(name: str) -> list[str]:
    """The names of all the files of a model that is split, from that of its first."""
    if not (found := _PART.fullmatch(name)) or int(found[2]) != 1:
        return [name]
    return [name, *(f"{found[1]}-{number:05}-of-{found[3]}.gguf" for number in range(2, int(found[3]) + 1))]


def files_of(first: Path) -> list[Path]:
    """A model's first file, and those of its other parts that lie beside it."""
    return [first, *(part for part in map(first.with_name, parts_of(first.name)[1:]) if part.is_file())]


def file_with_tag(repository: str, tag: str, files: Iterable[str]) -> str:
    """The file that a tag such as Q4_K_M stands for, or the first of its parts."""
    offered = defaultdict[str, list[str]](list)
    for file in sorted(files, key=lambda file: (len(file), file)):  # so that a whole file comes before its parts
        is_later_part = (part := _PART.fullmatch(file)) and int(part[2]) != 1
        is_model = file.endswith(".gguf") and "mmproj" not in file.lower()  # that is a model's image encoder
        if is_model and not is_later_part and (tags := _TAG.findall(file.upper())):
            offered[tags[-1]].append(file)
    # Unsloth's mixtures have a prefix, which people leave out.
    if not (found := offered.get(tag.upper()) or offered.get(f"UD-{tag.upper()}")):
        others = f"it has {', '.join(sorted(offered))}" if offered else "it has none with a tag in its name"
        raise SetupError(f"{repository} has no GGUF file with the tag {tag}; {others}.")
    if len({_PART.sub(r"\1.gguf", PurePosixPath(file).name) for file in found}) > 1:
        choice = " or ".join(f"{repository}/{file}" for file in found)
        raise SetupError(f"{repository} has several GGUF files with the tag {tag}; name {choice}.")
    return found[0]
