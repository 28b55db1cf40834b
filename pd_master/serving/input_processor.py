"""Turns a client's text, conversation and files into token ids, and a `GenerationRequest` into token logs."""

import math
from collections.abc import Mapping
from dataclasses import replace

from baton_common.checkpoint import Checkpoint
from baton_common.checkpoint.adapters import adapter_paths
from baton_common.errors import SetupError
from baton_common.protocol.messages import StreamPart
from baton_common.settings import MasterSettings
from pd_master.chat.conversation import Conversation
from pd_master.chat.output_format import OutputFormat
from pd_master.chat.reply_grammar import reply_grammar
from pd_master.chat.template import ChatTemplate
from pd_master.cluster.registry import NodeRegistry
from pd_master.errors import invalid
from pd_master.grammar.constraints import OutputConstraint
from pd_master.media.attachment import Attachments
from pd_master.media.loader import MediaLoader
from pd_master.media.placeholders import PlaceholderInserter
from pd_master.scheduling.token_log import TokenLog
from pd_master.serving.request import GenerationRequest
from pd_master.serving.tenants import Tenant
from pd_master.text.tokenizer import TokenizedPrompt, Tokenizer

MAX_SEQUENCES = 2048
_MAX_ECHOED_ENTRIES = 4_000_000  # enough for a context of 128k with 20 top logprobs
_MAX_SAMPLING_PARAMS_BYTES = 16 << 20
_BYTES_PER_BIAS = 16


class InputProcessor:
    """Prepares requests for the served model. The methods that encode are slow, so callers run them on a thread."""

    def __init__(
        self, checkpoint: Checkpoint, settings: MasterSettings, registry: NodeRegistry, defaults: Mapping[str, float]
    ) -> None:
        pretrained = checkpoint.load_tokenizer()
        self.model_names = list(dict.fromkeys(settings.served_model_name or [checkpoint.name]))
        self.adapter_names = list(adapter_paths(checkpoint.settings))
        if taken := set(self.adapter_names) & set(self.model_names):
            raise SetupError(f"--lora-modules names an adapter {min(taken)!r}, which is the model's own name.")
        self._short_context = checkpoint.short_context or math.inf
        self.sampling_defaults = defaults
        self.tokenizer = Tokenizer(checkpoint, pretrained)
        self._template = ChatTemplate(pretrained, settings.chat_template, self.tokenizer.eos_ids)
        self._registry = registry
        media_loader = MediaLoader(checkpoint, settings, self.tokenizer.backend.id_to_token)
        self.load_media, self._media_processor = media_loader.load, media_loader.processor
        self.takes_media = self._media_processor is not None

    @property
    def context_tokens(self) -> int:
        """The model's context length, or less if the nodes' KV pools cannot hold a sequence of that length."""
        return min(self.tokenizer.max_model_len, self._registry.max_tokens or self.tokenizer.max_model_len)

    @property
    def names(self) -> list[str]:
        return self.model_names + self.adapter_names

    def adapter_number(self, name: str | None) -> int:
        """Returns 0 for a name of the model itself."""
        return self.adapter_names.index(name) + 1 if name in self.adapter_names else 0

    def placeholder_inserter(self, attachments: Attachments) -> PlaceholderInserter | None:
        """Returns None if there are no attachments. Otherwise they must be inside their `load_media` block."""
        processor = self._media_processor
        return PlaceholderInserter(processor, self.tokenizer, attachments) if attachments and processor else None

    def encode_text(
        self, text: str, field: str, attachments: Attachments, *, add_special_tokens: bool
    ) -> TokenizedPrompt:
        """The files go where the text has the model's placeholder, or before the text if it has none."""
        if (inserter := self.placeholder_inserter(attachments)) is None:
            return TokenizedPrompt(self.tokenizer.encode(text, field, add_special_tokens=add_special_tokens))
        if inserter.placeholder not in text:
            text = inserter.placeholder * len(attachments) + text
        return inserter.encode(text, field, add_special_tokens=add_special_tokens)

    def encode_chat(self, conversation: Conversation) -> TokenizedPrompt:
        return conversation.encode(conversation.render(self._template), self.tokenizer)

    def encode_chat_for_generation(
        self, conversation: Conversation, constraint: OutputConstraint | None
    ) -> tuple[TokenizedPrompt, OutputFormat, str | None, str]:
        """Also returns how to parse the output, the grammar that it must match, and the field that asked for that."""
        text = conversation.render(self._template)
        self.tokenizer.check_fits(text, conversation.field_name)
        output_format = conversation.output_format(text, self._template)
        grammar, field = reply_grammar(output_format, constraint, self.tokenizer)
        return conversation.encode(text, self.tokenizer), output_format, grammar, field

    def create_logs(
        self, request: GenerationRequest, context_tokens: int, tenant: Tenant, session_id: str | None
    ) -> list[TokenLog]:
        """Returns a token log for each prompt, or raises an error that names the limit which the request exceeds."""
        _check_size(request)
        self.tokenizer.check_ids(list(request.stop_ids), "stop_token_ids")
        self.tokenizer.check_ids([token_id for token_id, _ in request.sampling.logit_bias], "logit_bias")
        stop_ids = request.stop_ids if request.ignore_eos else request.stop_ids | self.tokenizer.eos_ids
        logs = []
        for number, prompt in enumerate(request.prompts):
            self.tokenizer.check_ids(prompt.token_ids, request.field_names.prompt)
            prompt_logprobs = prompt.echo is not None and request.sampling.top_logprobs is not None
            sampling = request.sampling
            if not request.seeded:
                sampling = replace(sampling, seed=int.from_bytes(request.random_bytes(f"seed {number}", 8)))
            if request.best_of > request.n:  # the candidates are ranked by their logprobs
                sampling = replace(sampling, top_logprobs=sampling.top_logprobs or 0)
            max_length = _max_length(request, len(prompt.token_ids), context_tokens)
            log = TokenLog(
                prompt.token_ids,
                max_length,
                sampling,
                stop_ids,
                tenant.salt(request.cache_salt),
                open_ended=request.max_tokens is None or len(prompt.token_ids) + request.max_tokens > max_length,
                pending_logprobs=range(1, len(prompt.token_ids)) if prompt_logprobs else range(0),
                priority=tenant.priority(request.priority),
                tenant=tenant.name,
                session_id=session_id,
                media_items=prompt.media_items,
                media=prompt.media,
                adapter=request.adapter,
                long_rope=len(prompt.token_ids) > self._short_context,
                stream=StreamPart(request.stream_key, number * request.best_of) if request.stream_key else None,
                choices=request.best_of,
            )
            logs.append(log)
        return logs


def check_length(length: int, context: int, field: str, *, needs_output: bool = False) -> None:
    if length + needs_output > context:
        problem = f"{length} tokens leave no room for an answer in the maximum context length of {context}"
        raise invalid(field, problem, "context_length_exceeded")


def _check_size(request: GenerationRequest) -> None:
    """Each field is within its own limit by now, but the product of several can still be too large."""
    prompts, sampling = request.prompts, request.sampling
    if request.choices > MAX_SEQUENCES:
        raise invalid("n", f"a request may have at most {MAX_SEQUENCES} answers over all its prompts")
    echoed = sum(len(prompt.token_ids) for prompt in prompts if prompt.echo) * request.best_of
    if echoed * (1 + (sampling.top_logprobs or 0)) > _MAX_ECHOED_ENTRIES:
        raise invalid("echo", f"a reply may repeat at most {_MAX_ECHOED_ENTRIES} tokens and alternatives")
    text_bytes = len(sampling.grammar or "") + len(sampling.backend_options or "")
    if len(prompts) * (text_bytes + _BYTES_PER_BIAS * len(sampling.logit_bias)) > _MAX_SAMPLING_PARAMS_BYTES:
        problem = "too many prompts for a grammar, a logit_bias or backend_options of this size"
        raise invalid(request.field_names.prompt, problem)


def _max_length(request: GenerationRequest, prompt_tokens: int, context: int) -> int:
    """Returns the most tokens that a prompt and its output may have together."""
    names, room = request.field_names, context - prompt_tokens
    if prompt_tokens == 0:
        raise invalid(names.prompt, "it is empty, and the model needs at least one token to continue from")
    check_length(prompt_tokens, context, names.prompt, needs_output=request.max_tokens != 0)
    max_tokens = room if request.max_tokens is None else min(request.max_tokens, room)
    if request.sampling.min_tokens > max_tokens:
        raise invalid("min_tokens", f"it is more than the {max_tokens} tokens that the answer may have")
    return prompt_tokens + max_tokens
