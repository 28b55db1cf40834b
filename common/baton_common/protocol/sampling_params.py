"""The parameters with which a request's tokens are sampled."""

from dataclasses import dataclass

_MIN_TEMPERATURE = 1e-5  # below it, sampling is greedy anyway, and dividing by the temperature could overflow


@dataclass(frozen=True, slots=True)
class SamplingParams:
    temperature: float = 1.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int = 0  # unsigned, 64 bits
    min_p: float = 0.0

    # These change the logits before sampling: see `model_engine.sampling.logits_processors`.
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    grammar: str | None = None  # in llguidance's own form
    min_tokens: int = 0

    top_logprobs: int | None = None  # how many alternatives to list with each logprob; None asks for no logprobs
    backend_options: str | None = None  # a JSON object, of fields that only an external engine knows

    @property
    def greedy(self) -> bool:
        return self.temperature < _MIN_TEMPERATURE or self.top_k == 1
