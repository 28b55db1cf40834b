"""`/llm_generate`: one prompt, one output, and the devices that it ran on."""

from typing import Annotated

from pydantic import AfterValidator, Field, PositiveInt

from pd_master.api.dialects.base import GenerationRequestBody, ReplyFormatter
from pd_master.api.fields.sampling import SamplingOptions
from pd_master.api.responses import Json
from pd_master.serving.input_processor import InputProcessor
from pd_master.serving.request import ClientFieldNames, Delta, GenerationRequest, merge_deltas


class LlmGenerateRequest(GenerationRequestBody, SamplingOptions):
    checkpoint_fields = ("top_p", "top_k", "min_p", "repetition_penalty")  # no temperature: the default is greedy

    prompt: str
    max_new_tokens: PositiveInt = 20
    temperature: Annotated[float, Field(le=1e6), AfterValidator(lambda value: max(value, 0.0))] = 0.0

    def to_request(self, processor: InputProcessor) -> GenerationRequest:
        processor.tokenizer.check_fits(self.prompt, "prompt")
        prompt = processor.encode_text(self.prompt, "prompt", [], add_special_tokens=True)
        return self.completion_request([prompt], self.max_new_tokens, ClientFieldNames(), None, processor)


class LlmGenerateFormatter(ReplyFormatter[LlmGenerateRequest]):
    body_type = LlmGenerateRequest

    def full(self, deltas: list[Delta]) -> Json:
        output = merge_deltas(deltas)
        return {
            "prompt": self.body.prompt,
            "prompt_tokens": self.trace.prompt_tokens,
            "generated_token_ids": output.token_ids,
            "text": output.text,
            "decode_tokens": len(output.token_ids),
            "pipeline": [[rank.device for rank in stage] for stage in self.trace.nodes[-1].pipeline],
        }
