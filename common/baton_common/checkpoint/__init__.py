"""A model's files, from a folder, a GGUF file or the Hugging Face hub, and what can be known without its weights."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from baton_common.checkpoint import context, hub
from baton_common.checkpoint.gguf_file import folder_for
from baton_common.checkpoint.gguf_file.names import files_of
from baton_common.checkpoint.pooling import ROBERTA_TYPES, DenseModule, PoolingConfig, Task, read_pooling_config
from baton_common.checkpoint.quantization import METHOD_OF_FILE, CheckpointQuantization, describe_quantization
from baton_common.errors import SetupError, first_line
from baton_common.protocol.messages import AddedModel
from baton_common.settings import ModelSettings

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]
_VOCABULARY_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"]
_HUB_FILE = re.compile(r"\w[\w.-]*/\w[\w.-]*/.+\.gguf")
_HUB_TAG = re.compile(r"\w[\w.-]*/\w[\w.-]*:[\w.-]+")


class Checkpoint:
    """Each part is fetched when it is first needed, so a master never downloads weights."""

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.name = settings.model
        self._small_files = _SMALL_FILES + (["*.py"] if settings.trust_remote_code else [])

    @cached_property
    def gguf_file(self) -> Path | None:
        path = Path(self.name).expanduser()
        if _HUB_FILE.fullmatch(self.name) and not Path(path.parts[0]).exists():
            return hub.fetch_gguf(self.name, self.settings.revision)
        if _HUB_TAG.fullmatch(self.name) and not path.exists():
            return hub.fetch_tagged_gguf(self.name, self.settings.revision)
        return path if path.is_file() or (path.suffix.lower() == ".gguf" and not path.is_dir()) else None

    @property
    def commit(self) -> str | None:
        """The commit of a model from the hub, whose cached folder is named for it. None for a local or GGUF model."""
        return None if self.gguf_file or Path(self.name).expanduser().is_dir() else self.folder.name

    @property
    def gguf_footprint(self) -> dict[str, Any]:
        return self._read_json(self.folder / "footprint.json")

    @property
    def gguf_index(self) -> dict[str, Any]:
        return self._read_json(self.folder / "tensors.json")

    @cached_property
    def folder(self) -> Path:
        if self.gguf_file:
            return folder_for(self.gguf_file, self.settings.cache_folder)
        folder = _find(self.name, self.settings.revision, self._small_files)
        if (folder / "adapter_config.json").is_file():
            advice = "serve its base model with --lora-modules NAME=PATH, or move adapter_config.json away"
            raise SetupError(f"{self.name} has an adapter, and is no model by itself; {advice}.")
        return folder

    @cached_property
    def tokenizer_folder(self) -> Path:
        if self.settings.tokenizer is None:
            return self.folder
        return _find(self.settings.tokenizer, None, self._small_files)

    @property
    def weight_files(self) -> list[Path]:
        return self._weights[0]

    @property
    def weight_map(self) -> dict[str, Path]:
        """The shard of each tensor, if the weights have an index."""
        return self._weights[1]

    @cached_property
    def quantization(self) -> CheckpointQuantization | None:
        """How another tool has quantized the weights, if one has. A GGUF file has a type for each tensor instead."""
        files = {name: self._read_json(self.folder / name) for name in METHOD_OF_FILE if (self.folder / name).is_file()}
        return describe_quantization(self.raw_config, files)

    @property
    def quantization_marks(self) -> list[str]:
        """What Baton cannot read of that quantization, as `key=value`."""
        return list(self.quantization.unreadable) if self.quantization else []

    @cached_property
    def pooling(self) -> PoolingConfig | None:
        """How the model embeds or reranks, or None if it generates."""
        return None if self.gguf_file else read_pooling_config(self.name, self.folder, self.raw_config)

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else "generate"

    @cached_property
    def dense_files(self) -> dict[DenseModule, Path]:
        """The weights of the dense layers that follow an embedding model's pooling."""
        files = {}
        for module in self.pooling.modules if self.pooling else ():
            if isinstance(module, DenseModule):
                candidates = (self.folder / module.folder / name for name in ("model.safetensors", "pytorch_model.bin"))
                if (file := next(filter(self._obtain, candidates), None)) is None:
                    raise SetupError(f"{self.name} has no weights in {module.folder}, which modules.json names.")
                files[module] = file
        return files

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        return self._read_json(self.folder / "config.json")

    @cached_property
    def config(self) -> Any:
        """The config as `transformers` reads it, with every default filled in.

        A model's own config class is used only for a type that the library lacks. Some repositories, DeepSeek's among
        them, still carry one from before the library had theirs, with other fields than the families expect.
        """
        from transformers import CONFIG_MAPPING, AutoConfig

        model_type = self.raw_config.get("model_type")
        trust = self.settings.trust_remote_code and str(model_type) not in CONFIG_MAPPING
        try:
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=trust)
        except Exception as error:  # its validators raise many unrelated types
            raise SetupError(f"Cannot use the {model_type} config of {self.name}: {first_line(error)}.") from error

    @property
    def vocab_size(self) -> int:
        if not isinstance(size := getattr(self._text_config, "vocab_size", None), int) or size < 1:
            raise SetupError(f"The config of {self.name} has no vocab_size.")
        return size

    @property
    def max_model_len(self) -> int:
        if not (trained := context.trained_context(self._text_config) or self.settings.max_model_len):
            raise SetupError(f"The config of {self.name} has no max_position_embeddings; give --max-model-len.")
        usual = trained
        if self.pooling:
            if self.raw_config.get("model_type") in ROBERTA_TYPES:
                trained -= self._text_config.pad_token_id + 1
            usual = min(trained, self.pooling.max_seq_length or trained)
        wanted = self.settings.max_model_len or usual
        if wanted > trained:
            raise SetupError(f"--max-model-len is {wanted}, but {self.name} has a context of {trained} tokens.")
        return wanted

    @property
    def short_context(self) -> int | None:
        return context.short_context(self._text_config)

    def load_tokenizer(self) -> Any:
        """`tokenizer.json` as it is saved, with the tokens and the template that the other files add.

        `AutoTokenizer` would keep only its vocabulary, and take the rest from a class that may split text otherwise
        than the model was trained with. That is used only where there is no such file, or the model's own code is
        trusted to read it. The result is large, so it is not kept here.
        """
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        folder, trust = self.tokenizer_folder, self.settings.trust_remote_code
        config = self._optional_json(folder / "tokenizer_config.json")
        as_saved = self._vocabulary_file.name == "tokenizer.json" and not (trust and "auto_map" in config)
        try:
            loader: Any = PreTrainedTokenizerFast if as_saved else AutoTokenizer
            tokenizer = loader.from_pretrained(folder, trust_remote_code=trust, split_special_tokens=False)
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.backend_tokenizer.no_padding()
        except Exception as error:  # `tokenizers` raises plain Exception
            raise SetupError(f"Cannot load the tokenizer of {self.name}: {first_line(error)}.") from error
        for name in {"bos_token", "eos_token"} - config.keys():  # a template may use them, and GPT-2 names neither
            if getattr(tokenizer, name) is None and isinstance(token_id := self.raw_config.get(f"{name}_id"), int):
                setattr(tokenizer, name, tokenizer.added_tokens_decoder.get(token_id))
        tokenizer.chat_template = self._processor_template or tokenizer.chat_template
        return tokenizer

    def processor_config(self, part: str) -> dict[str, Any]:
        """How images or audio are preprocessed. Newer checkpoints keep that in `processor_config.json`."""
        options: dict[str, Any] = self._optional_json(self.folder / "processor_config.json").get(part, {})
        return options or self._optional_json(self.folder / "preprocessor_config.json")

    def eos_ids(self, tokenizer: Any) -> frozenset[int]:
        configs = self.generation_config, self.raw_config, self.raw_config.get("text_config") or {}
        ids = next((config["eos_token_id"] for config in configs if "eos_token_id" in config), None)
        named = [*(ids if isinstance(ids, list) else [ids]), tokenizer.eos_token_id]
        return frozenset(i for i in named if isinstance(i, int) and 0 <= i < self.vocab_size)

    @property
    def generation_config(self) -> dict[str, Any]:
        return self._optional_json(self.folder / "generation_config.json")

    @property
    def chat_template_source(self) -> object:
        """The chat template, in whichever form the files have it, or None."""
        if (file := self.tokenizer_folder / "chat_template.jinja").is_file():
            return file.read_bytes()
        in_config = self._optional_json(self.tokenizer_folder / "tokenizer_config.json").get("chat_template")
        return in_config or self._processor_template or None

    @property
    def has_chat_template(self) -> bool:
        return self.chat_template_source is not None

    @property
    def config_digest(self) -> str:
        config = {key: value for key, value in self.raw_config.items() if key != "transformers_version"}
        config |= {"pooling": repr(replace(self.pooling, max_seq_length=None))} if self.pooling else {}
        return _digest(json.dumps(config, sort_keys=True).encode())

    @property
    def tokenizer_digest(self) -> str:
        return _digest(self._vocabulary_file.read_bytes())

    def added_as(self, name: str) -> AddedModel:
        """Tells a master where to find the same files: by an absolute path, or on the hub at the same commit."""
        own, revision = self.settings, self.commit or self.settings.revision
        tokenizer, adapters = own.tokenizer and _absolute(own.tokenizer), tuple(own.lora_modules or ())
        return AddedModel(name, _absolute(own.model), revision, tokenizer, own.max_model_len, adapters)

    @cached_property
    def _weights(self) -> tuple[list[Path], dict[str, Path]]:
        """The first layout whose first file is there. A download may hold the index of a format that it left out."""
        if self.gguf_file:
            return files_of(self.gguf_file), {}
        missing = []
        for files, shards in self._weight_layouts():
            if (absent := next((file for file in files if not self._obtain(file)), None)) is None:
                return files, shards
            if absent != files[0]:
                raise SetupError(f"{self.name} has no {absent.name}, which its index names.")
            missing.append(absent.name)
        raise SetupError(f"{self.name} has no {' or '.join(missing)}.")

    def _weight_layouts(self) -> Iterator[tuple[list[Path], dict[str, Path]]]:
        """The files that may hold the weights, the preferred first, each with its index."""
        stem = self.quantization and self.quantization.file_stem
        for name in "model.safetensors", *([f"{stem}.safetensors"] if stem else []), "pytorch_model.bin":
            whole = self.folder / name
            if self.commit or not whole.is_file():  # a model that was saved again in one file leaves its index behind
                index = self._optional_json(self.folder / f"{name}.index.json").get("weight_map", {})
                if paths := {shard: self.folder / shard for shard in set(index.values())}:
                    yield sorted(paths.values()), {tensor: paths[shard] for tensor, shard in index.items()}
            yield [whole], {}

    def _obtain(self, file: Path) -> bool:
        if not file.is_file() and self.commit:
            hub.fetch_large_file(self.name, self.folder, file)
        return file.is_file()

    @property
    def _vocabulary_file(self) -> Path:
        for name in _VOCABULARY_FILES:
            if (file := self.tokenizer_folder / name).is_file():
                return file
        problem = "has a vocabulary of a kind that Baton does not know" if self.gguf_file else "has no tokenizer"
        raise SetupError(f"{self.settings.tokenizer or self.name} {problem}; name its tokenizer with --tokenizer.")

    @cached_property
    def _text_config(self) -> Any:
        """Falls back to the raw config, since an external engine may know a model that this `transformers` does not."""
        from transformers import CONFIG_MAPPING

        has_code = self.settings.trust_remote_code and "auto_map" in self.raw_config
        if has_code or str(self.raw_config.get("model_type")) in CONFIG_MAPPING:
            return self.config.get_text_config()
        return SimpleNamespace(**self.raw_config | (self.raw_config.get("text_config") or {}))

    @property
    def _processor_template(self) -> str | None:
        """A model that takes media may keep its template apart from its tokenizer."""
        if (self.tokenizer_folder / "chat_template.jinja").is_file():  # the newer place, which takes precedence
            return None
        return self._optional_json(self.tokenizer_folder / "chat_template.json").get("chat_template")

    def _optional_json(self, file: Path) -> dict[str, Any]:
        return self._read_json(file) if file.is_file() else {}

    def _read_json(self, file: Path) -> dict[str, Any]:
        try:
            content = json.loads(file.read_bytes())
        except FileNotFoundError as error:
            raise SetupError(f"{self.name} is not a model: it has no {file.name}.") from error
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot read {file}: {first_line(error)}.") from error
        if not isinstance(content, dict):
            raise SetupError(f"Cannot read {file}: it is not a JSON object.")
        return content


def _find(name: str, revision: str | None, patterns: list[str]) -> Path:
    path = Path(name).expanduser()
    if not name or path.is_file():
        raise SetupError(f"{name!r} is neither a model's folder nor its name on the Hugging Face hub.")
    return path if path.is_dir() else hub.fetch_small_files(name, revision, patterns)


def _absolute(name: str) -> str:
    return str(path.absolute()) if (path := Path(name).expanduser()).exists() else name


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
