"""All that there is to know about one prompt's answers. Any node can continue them; KV only makes that cheaper."""

from dataclasses import InitVar, dataclass, field

from baton_common.protocol.codec import ProtocolError
from baton_common.protocol.messages import (
    Attempt,
    ChoiceTokens,
    EncoderInput,
    EncoderInputWanted,
    Generate,
    Handoff,
    MediaItem,
    PromptLogprobs,
    SchedulingParams,
    Token,
)
from baton_common.protocol.prefix_hash import PageHashes
from baton_common.protocol.sampling_params import SamplingParams
from pd_master.media.attachment import ProcessedMedia


@dataclass(eq=False)
class TokenLog:
    prompt: tuple[int, ...]
    max_length: int
    sampling: SamplingParams
    stop_ids: frozenset[int] = frozenset()
    cache_salt: str = ""
    open_ended: bool = False  # the client set no limit, so `max_length` says nothing of how long the log will be
    pending_logprobs: range = range(0)  # the prompt's positions that still need a score
    priority: int = 0
    session_id: str | None = None
    media_items: tuple[MediaItem, ...] = ()
    media: tuple[ProcessedMedia, ...] = ()
    choices: InitVar[int] = 1
    answers: dict[int, list[int]] = field(init=False)  # of the choices that have not ended
    hashes: PageHashes = field(init=False)  # of the prompt

    def __post_init__(self, choices: int) -> None:
        self.hashes = PageHashes(self.cache_salt, self.media_items)
        self.answers = {choice: [] for choice in range(choices) if self.max_length > len(self.prompt)}

    def __len__(self) -> int:
        """Of the longest choice, with the prompt."""
        return len(self.prompt) + max(map(len, self.answers.values()), default=0)

    @property
    def next_length(self) -> int:
        return min(len(self) + 1, self.max_length)

    @property
    def complete(self) -> bool:
        return not self.answers and not self.pending_logprobs

    @property
    def undivided(self) -> bool:
        """Whether the choices are all the same so far, so that one transfer of KV serves them all."""
        return len(set(map(tuple, self.answers.values()))) <= 1

    def append(self, token: Token) -> None:
        answer = self.answers[token.choice]
        _check_turn(token.position, due=len(self.prompt) + len(answer))
        answer.append(token.token_id)
        if token.position + 1 >= self.max_length or token.token_id in self.stop_ids:
            del self.answers[token.choice]

    def record(self, entries: PromptLogprobs) -> None:
        _check_turn(entries.position, due=self.pending_logprobs.start)
        self.pending_logprobs = self.pending_logprobs[len(entries.entries) :]

    def command(
        self, attempt: Attempt, node_limit: int, handoff: Handoff | None, scheduling: SchedulingParams
    ) -> Generate:
        return Generate(
            attempt,
            self.prompt,
            min(self.max_length, node_limit),
            self.sampling,
            tuple(ChoiceTokens(number, tuple(answer)) for number, answer in self.answers.items()) or (ChoiceTokens(0),),
            self.stop_ids,
            self.cache_salt,
            self.pending_logprobs.start if self.pending_logprobs else None,
            handoff,
            scheduling,
            self.media_items,
        )

    def piece(self, wanted: EncoderInputWanted) -> EncoderInput:
        for medium in self.media:
            if medium.digest == wanted.digest and wanted.number < len(medium.pieces):
                return EncoderInput(wanted.attempt, wanted.digest, wanted.number, medium.pieces[wanted.number])
        raise ProtocolError("a piece was wanted that the prompt does not have")


def _check_turn(position: int, due: int) -> None:
    if position != due:
        raise ProtocolError(f"position {position} came when {due} was due")
