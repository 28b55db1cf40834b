"""The source of truth for a prompt's output. Any node can continue a token log; KV only makes that cheaper."""

from dataclasses import InitVar, dataclass, field

from baton_common.protocol import messages
from baton_common.protocol.codec import ProtocolError
from baton_common.protocol.messages import Attempt, ChoiceTokens, GenerateCommand, Handoff, MediaItem, SampledToken
from baton_common.protocol.prefix_hash import PageHashes, kv_salt
from baton_common.protocol.sampling_params import SamplingParams
from pd_master.media.attachment import ProcessedMedia


@dataclass(eq=False)
class TokenLog:
    """What is generated: a prompt, its parameters and its output so far. Its `DispatchState` says where that runs."""

    prompt: tuple[int, ...]
    max_length: int
    sampling: SamplingParams
    stop_ids: frozenset[int] = frozenset()
    cache_salt: str = ""
    open_ended: bool = False  # the client set no limit, so `max_length` says nothing of how long the log will be
    pending_logprobs: range = range(0)  # the prompt's positions that still need a logprob
    priority: int = 0
    tenant: str = ""  # the name of the API key
    session_id: str | None = None
    media_items: tuple[MediaItem, ...] = ()
    media: tuple[ProcessedMedia, ...] = ()
    adapter: int = 0
    long_rope: bool = False  # the prompt is beyond LongRoPE's short context, so nodes cache it under other hashes
    stream: messages.StreamPart | None = None
    resumed_from: messages.NodeInfo | None = None  # the node that sampled the output with which it came to this master
    choices: InitVar[int] = 1
    outputs: dict[int, list[int]] = field(init=False)  # the output tokens of each choice that has not ended
    kv_salt: str = field(init=False)
    _hashes: PageHashes = field(init=False)

    def __post_init__(self, choices: int) -> None:
        self.kv_salt = kv_salt(self.cache_salt, self.adapter, long_rope=self.long_rope)
        self._hashes = PageHashes(self.kv_salt, self.media_items)
        self.outputs = {choice: [] for choice in range(choices) if self.max_length > len(self.prompt)}

    def __len__(self) -> int:
        """Counts the prompt and the output tokens of the longest choice."""
        return len(self.prompt) + max(map(len, self.outputs.values()), default=0)

    @property
    def next_length(self) -> int:
        return min(len(self) + 1, self.max_length)

    @property
    def complete(self) -> bool:
        return not self.outputs and not self.pending_logprobs

    @property
    def choices_identical(self) -> bool:
        """Whether all choices have the same tokens so far, so that one KV transfer serves them all."""
        return len(set(map(tuple, self.outputs.values()))) <= 1

    @property
    def shared_tokens(self) -> tuple[int, ...]:
        """The tokens that a node can take from its prefix cache: the prompt, and the output if there is one choice."""
        return (*self.prompt, *next(iter(self.outputs.values()))) if len(self.outputs) == 1 else self.prompt

    def page_hashes(self, page_size: int) -> list[str]:
        return self._hashes.of(self.shared_tokens, page_size)

    def append(self, token: SampledToken) -> None:
        output = self.outputs[token.choice]
        _check_position(token.position, expected=len(self.prompt) + len(output))
        output.append(token.token_id)
        if token.position + 1 >= self.max_length or token.token_id in self.stop_ids:
            del self.outputs[token.choice]

    def record_prompt_logprobs(self, logprobs: messages.PromptLogprobs) -> None:
        _check_position(logprobs.position, expected=self.pending_logprobs.start)
        self.pending_logprobs = self.pending_logprobs[len(logprobs.entries) :]

    def command(
        self, attempt: Attempt, max_tokens: int, handoff: Handoff | None, params: messages.SchedulingParams
    ) -> GenerateCommand | messages.PoolCommand:
        return GenerateCommand(
            attempt,
            self.prompt,
            min(self.max_length, max_tokens),
            self.sampling,
            tuple(ChoiceTokens(number, tuple(output)) for number, output in self.outputs.items()) or (ChoiceTokens(0),),
            self.stop_ids,
            self.cache_salt,
            self.pending_logprobs.start if self.pending_logprobs else None,
            handoff,
            params,
            self.media_items,
            self.adapter,
            self.stream,
        )

    def encoder_input(self, wanted: messages.EncoderInputWanted) -> messages.EncoderInput:
        for medium in self.media:
            if medium.digest == wanted.digest and wanted.number < len(medium.inputs):
                return messages.EncoderInput(wanted.attempt, wanted.digest, wanted.number, medium.inputs[wanted.number])
        raise ProtocolError("the node asked for an encoder input that the prompt does not have")


def _check_position(position: int, expected: int) -> None:
    if position != expected:
        raise ProtocolError(f"the node sent position {position}, but position {expected} was next")
