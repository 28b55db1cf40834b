"""How a checkpoint in the layout of sentence-transformers turns a text into a vector, or a pair into a score.

Such a *pooling model* generates nothing. `modules.json` lists its steps: the transformer, a pooling of its tokens'
states, and then any dense layers and normalizations. A cross-encoder is a classifier of one label, and often has no
such list. Whatever these files ask for and Baton does not implement is refused, since a vector that is wrong looks
just like one that is right.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, TypeAdapter, ValidationError

from baton_common.errors import SetupError, first_line

Task: TypeAlias = Literal["generate", "embed", "rerank"]
PoolingMode: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
DenseActivation: TypeAlias = Literal["Identity", "Tanh", "ReLU"]

# As RoBERTa's, their positions begin after the padding token's id, which shortens the context.
ROBERTA_TYPES = "roberta", "xlm-roberta", "camembert", "mpnet"
ENCODER_TYPES = "bert", "distilbert", *ROBERTA_TYPES

# Older checkpoints have a flag for each mode. Several modes are concatenated in this order.
_MODE_FLAGS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_DENSE_ACTIVATIONS: dict[str, DenseActivation] = {
    "torch.nn.modules.linear.Identity": "Identity",
    "torch.nn.modules.activation.Tanh": "Tanh",
    "torch.nn.modules.activation.ReLU": "ReLU",
}
_TRANSFORMER_FILES = [f"sentence_{kind}_config.json" for kind in ("bert", "roberta", "distilbert", "camembert")]
_TRANSFORMER_FILES += ["sentence_xlm-roberta_config.json"]

_File = TypeVar("_File")


@dataclass(frozen=True)
class DenseModule:
    folder: str
    in_features: int
    out_features: int
    bias: bool
    activation: DenseActivation


@dataclass(frozen=True)
class NormalizeModule:
    """Scales a vector to length one."""


@dataclass(frozen=True)
class PoolingConfig:
    task: Literal["embed", "rerank"]
    modes: tuple[PoolingMode, ...] = ("cls",)
    modules: tuple[DenseModule | NormalizeModule, ...] = ()  # those after the pooling
    include_prompt: bool = True  # whether a prompt's tokens count in the pooling
    max_seq_length: int | None = None
    lowercase: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""

    @property
    def normalizes(self) -> bool:
        return self.modules[-1:] == (NormalizeModule(),)

    def dimensions(self, hidden_size: int) -> int:
        """How many numbers the model gives for a text."""
        widths = [module.out_features for module in self.modules if isinstance(module, DenseModule)]
        return 1 if self.task == "rerank" else [len(self.modes) * hidden_size, *widths][-1]


class _ListedModule(BaseModel):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The class's name, if it is the library's own. Its module has changed from version to version."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _ModuleFile(BaseModel):
    """A setting that is not declared here must be off."""

    model_config = ConfigDict(extra="allow")


class _TransformerFile(_ModuleFile):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction", "sequence-classification"] = "feature-extraction"
    modality_config: dict[Literal["text"], Any] = {}
    module_output_name: Literal["token_embeddings", "scores"] = "token_embeddings"
    unpad_inputs: bool | None = None  # it changes only the library's speed


class _PoolingFile(_ModuleFile):
    embedding_dimension: int = 0
    word_embedding_dimension: int = 0
    pooling_mode: PoolingMode | list[PoolingMode] | None = None
    include_prompt: bool = True


class _NormalizeFile(_ModuleFile):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _DenseFile(_NormalizeFile):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"


class _ModelFile(BaseModel):
    prompts: dict[str, str | None] = Field(default_factory=dict)
    default_prompt_name: str | None = None
    truncate_dim: None = None


def read_pooling_config(name: str, folder: Path, config: Mapping[str, Any]) -> PoolingConfig | None:
    """Returns None for a model that generates. `config` is its `config.json`."""
    architecture = str((config.get("architectures") or [""])[0])
    is_classifier = architecture.endswith("ForSequenceClassification")
    if not is_classifier and not (folder / "modules.json").is_file():
        is_decoder = config.get("is_decoder") or architecture.endswith(("ForCausalLM", "LMHeadModel"))
        if config.get("model_type") in ENCODER_TYPES and not is_decoder:
            advice = "save it with sentence-transformers to serve its embeddings"
            raise SetupError(f"{name} is an encoder with no modules.json to say how its tokens are pooled; {advice}.")
        return None
    try:
        return _read(folder, is_classifier=is_classifier)
    except _Unsupported as error:
        raise SetupError(f"{name} uses {error}, which Baton does not implement.") from None


class _Unsupported(Exception):
    """The message names a setting or a module."""


def _read(folder: Path, *, is_classifier: bool) -> PoolingConfig:
    listed = _load(folder, "modules.json", list[_ListedModule], [])
    if outside := [each.path for each in listed if each.path.startswith("/") or ".." in PurePosixPath(each.path).parts]:
        raise _Unsupported(f"a module outside its folder, at {outside[0]}")
    own_file = next((file for file in _TRANSFORMER_FILES if (folder / file).is_file()), _TRANSFORMER_FILES[0])
    transformer = _load_module(folder, own_file, _TransformerFile)
    model = _load(folder, "config_sentence_transformers.json", _ModelFile, {})
    prompts = {name: prompt or "" for name, prompt in model.prompts.items()}
    if model.default_prompt_name not in (None, *prompts):
        raise _Unsupported(f"the default prompt {model.default_prompt_name!r} without its text")
    # Newer checkpoints keep the length only with their tokenizer, where a huge number means none.
    length = transformer.max_seq_length or _load(folder, "tokenizer_config.json", dict, {}).get("model_max_length")
    common: dict[str, Any] = {
        "max_seq_length": int(length) if isinstance(length, int | float) and length >= 1 else None,
        "lowercase": transformer.do_lower_case,
        "prompts": prompts,
        "default_prompt": prompts.get(model.default_prompt_name or "", ""),
    }
    kinds = [module.kind for module in listed]
    if is_classifier and kinds in ([], ["Transformer"]):
        return PoolingConfig("rerank", **common)
    if kinds[:2] != ["Transformer", "Pooling"]:
        raise _Unsupported(f"the modules [{', '.join(kinds)}]")
    if listed[0].path:
        raise _Unsupported(f"a transformer in the subfolder {listed[0].path}")
    pooling = _load_module(folder, f"{listed[1].path}/config.json", _PoolingFile)
    flagged = [mode for flag, mode in _MODE_FLAGS.items() if (pooling.model_extra or {}).get(flag)]
    modes = [pooling.pooling_mode] if isinstance(pooling.pooling_mode, str) else pooling.pooling_mode or flagged
    later = tuple(_later_module(folder, module) for module in listed[2:])
    return PoolingConfig("embed", tuple(modes) or ("mean",), later, pooling.include_prompt, **common)


def _later_module(folder: Path, module: _ListedModule) -> DenseModule | NormalizeModule:
    file = f"{module.path}/config.json"
    if module.kind == "Normalize":
        _load_module(folder, file, _NormalizeFile)
        return NormalizeModule()
    if module.kind != "Dense":
        raise _Unsupported(f"the module {module.kind}")
    dense = _load_module(folder, file, _DenseFile)
    if (activation := _DENSE_ACTIVATIONS.get(dense.activation_function)) is None:
        raise _Unsupported(f"activation_function={dense.activation_function} in {file}")
    return DenseModule(module.path, dense.in_features, dense.out_features, dense.bias, activation)


def _load_module(folder: Path, file: str, schema: type[_File]) -> _File:
    content = _load(folder, file, schema, {})
    assert isinstance(content, _ModuleFile)
    for key, value in (content.model_extra or {}).items():
        if value and key not in _MODE_FLAGS:
            raise _Unsupported(f"{key}={value} in {file}")
    return content


def _load(folder: Path, file: str, schema: type[_File], if_absent: object) -> _File:
    path = folder / file.lstrip("/")
    if schema in (_PoolingFile, _DenseFile) and not path.is_file():
        raise SetupError(f"There is no {path}, which modules.json names.")
    try:
        return TypeAdapter(schema).validate_python(json.loads(path.read_bytes()) if path.is_file() else if_absent)
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] not in ("literal_error", "none_required"):
            where = ".".join(map(str, problem["loc"])) or "its content"
            raise SetupError(f"Cannot read {path}: {where}: {problem['msg']}.") from error
        raise _Unsupported(f"{problem['loc'][0]}={problem['input']} in {file}") from error
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {path}: {first_line(error)}.") from error
