"""The bodies and replies of OpenAI's embeddings, and of reranking as Cohere, Jina and vLLM have it."""

from abc import abstractmethod
from base64 import b64encode
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, ValidatorFunctionWrapHandler, WrapValidator

from baton_common.checkpoint.pooling import Task
from baton_common.protocol.messages import PoolingText
from pd_master.api.dialects.base import BodyWithModelName
from pd_master.api.fields.unsupported import UnsupportedFieldRule
from pd_master.api.responses import Json
from pd_master.errors import invalid
from pd_master.observability.request_trace import RequestTrace
from pd_master.serving.pooling import PoolingService
from pd_master.text.pooling_tokenizer import LengthLimit

MAX_TEXTS = 2048  # as at OpenAI

Vectors: TypeAlias = NDArray[np.float32]


def _described(expected: str) -> WrapValidator:
    """Gives a union one error, in place of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValueError:
            raise ValueError(f"Input should be {expected}") from None

    return WrapValidator(validate)


_Texts = Annotated[list[str], Field(fail_fast=True)]
_TokenIds = Annotated[list[int], Field(fail_fast=True)]
_Input = Annotated[
    str | _Texts | _TokenIds | Annotated[list[_TokenIds], Field(fail_fast=True)],
    _described("a text, a list of token ids, or a list of either"),
]
_Document = Annotated[str | dict[str, Any], _described("a text, or an object with a text")]


class PoolingRequestBody(BodyWithModelName):
    task: ClassVar[Task]
    # Other servers' fields that would change the result.
    refused = {  # noqa: RUF012
        **dict.fromkeys(["messages", "instruction", "prompt", "chat_template"], UnsupportedFieldRule(("",))),
        **dict.fromkeys(["input_type", "task"], UnsupportedFieldRule(instead="an embedding's prompt_name")),
        **dict.fromkeys(["truncation_side", "truncation_direction"], UnsupportedFieldRule(("right", "Right"))),
        **dict.fromkeys(["normalize", "normalized", "use_activation", "embd_normalize"], UnsupportedFieldRule()),
        **dict.fromkeys(["embed_dtype", "embedding_type", "output_dtype"], UnsupportedFieldRule(("float", "float32"))),
        **dict.fromkeys(["late_chunking", "stream"], UnsupportedFieldRule((False,))),
        "endianness": UnsupportedFieldRule(("native", "little")),
        "output_dimension": UnsupportedFieldRule(instead="dimensions"),
        "max_chunks_per_doc": UnsupportedFieldRule((1,), "max_tokens_per_doc"),
        "max_tokens_per_query": UnsupportedFieldRule((0,), "truncate_prompt_tokens"),
        "rank_fields": UnsupportedFieldRule((["text"],)),
        "top_k": UnsupportedFieldRule(instead="top_n"),
    }

    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)  # -1 means the context
    truncate: bool = False  # another spelling of that
    priority: int = Field(default=0, ge=-(2**31), lt=2**31)
    user: str | None = None

    @abstractmethod
    def tokenize(self, service: PoolingService, context_tokens: int) -> list[PoolingText]:
        """Runs on a worker thread, as does `reply`."""

    @abstractmethod
    def reply(self, vectors: Vectors, service: PoolingService, trace: RequestTrace) -> Json: ...

    def length_limit(self, context_tokens: int) -> LengthLimit:
        asked = self.truncate_prompt_tokens
        tokens = context_tokens if asked is None or asked < 0 else min(asked, context_tokens)
        return LengthLimit(tokens, self.truncate or asked is not None)

    def envelope(self, id_prefix: str, trace: RequestTrace) -> Json:
        usage = {"prompt_tokens": trace.prompt_tokens, "total_tokens": trace.prompt_tokens}
        return {"id": trace.new_reply_id(id_prefix), "model": self.model or trace.model, "usage": usage}


class EmbeddingRequest(PoolingRequestBody):
    task = "embed"

    input: _Input
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(default=None, ge=1)
    prompt_name: str | None = None
    add_special_tokens: bool | None = None

    def tokenize(self, service: PoolingService, context_tokens: int) -> list[PoolingText]:
        if (self.dimensions or 0) > service.dimensions:
            raise invalid("dimensions", f"this model has only {service.dimensions}")
        is_single = isinstance(self.input, str) or (bool(self.input) and isinstance(self.input[0], int))
        inputs: Any = [self.input] if is_single else self.input
        _check_count(len(inputs), "input")
        field, limit = "input" if is_single else "input[{}]", self.length_limit(context_tokens)
        tokenizer, special = service.tokenizer, self.add_special_tokens
        if isinstance(inputs[0], str):
            return tokenizer.encode(inputs, field, self.prompt_name, limit, add_special_tokens=special is not False)
        if self.prompt_name is not None:
            raise invalid("prompt_name", "it needs texts, and not token ids")
        return [
            tokenizer.take_ids(token_ids, field.format(index), limit, add_special_tokens=special)
            for index, token_ids in enumerate(inputs)
        ]

    def reply(self, vectors: Vectors, service: PoolingService, trace: RequestTrace) -> Json:
        shortened = vectors[:, : self.dimensions]
        renormalizes = service.config.normalizes and shortened.shape != vectors.shape

        def embedding(vector: Vectors) -> str | list[float]:
            if renormalizes:
                vector = vector / np.float32(max(float(np.square(vector).sum()) ** 0.5, 1e-12))
            return b64encode(vector.tobytes()).decode() if self.encoding_format == "base64" else vector.tolist()

        data = [{"object": "embedding", "index": i, "embedding": embedding(each)} for i, each in enumerate(shortened)]
        return {"object": "list", **self.envelope("embd-", trace), "data": data}


class RerankRequest(PoolingRequestBody):
    task = "rerank"

    query: str
    documents: list[_Document] = Field(fail_fast=True)
    top_n: int = Field(default=0, ge=0)  # 0 means all
    return_documents: bool = True
    max_tokens_per_doc: int | None = Field(default=None, ge=1)
    raw_scores: bool = False

    def tokenize(self, service: PoolingService, context_tokens: int) -> list[PoolingText]:
        _check_count(len(self.documents), "documents")
        limit = self.length_limit(context_tokens)
        limit = limit._replace(truncates=limit.truncates or self.max_tokens_per_doc is not None)
        texts = list(map(self._text, range(len(self.documents))))
        return service.tokenizer.encode_pairs(self.query, texts, limit, self.max_tokens_per_doc)

    def reply(self, vectors: Vectors, service: PoolingService, trace: RequestTrace) -> Json:
        logits = vectors[:, 0].astype(np.float64)
        scores = (logits if self.raw_scores else np.exp(-np.logaddexp(0, -logits))).tolist()
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": self._text(index)}} if self.return_documents else {})
            for index in np.argsort(-logits, kind="stable")[: self.top_n or None].tolist()
        ]
        return {**self.envelope("rerank-", trace), "results": results}

    def _text(self, index: int) -> str:
        document = self.documents[index]
        if not isinstance(text := document.get("text") if isinstance(document, dict) else document, str):
            raise invalid(f"documents[{index}]", "Input should be a text, or an object with a text")
        return text


def _check_count(count: int, field: str) -> None:
    if not 0 < count <= MAX_TEXTS:
        raise invalid(field, f"it must have from 1 to {MAX_TEXTS} items")
