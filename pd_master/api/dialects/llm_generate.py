"""`/llm_generate`: one prompt, one answer, and the devices that it ran on."""

from typing import Annotated

from pydantic import AfterValidator, Field, PositiveInt

from pd_master.api.dialects.base import GenerationBody, Reply
from pd_master.api.fields.sampling import SamplingOptions
from pd_master.api.responses import Json
from pd_master.serving.prompt import Prompt
from pd_master.serving.request import Delta, FieldNames, GenerationRequest, fold
from pd_master.serving.service import GenerationService


class LlmGenerateRequest(GenerationBody, SamplingOptions):
    set_by_checkpoint = ("top_p", "top_k", "min_p", "repetition_penalty")  # it is greedy unless told otherwise

    prompt: str
    max_new_tokens: PositiveInt = 20
    temperature: Annotated[float, Field(le=1e6), AfterValidator(lambda value: max(value, 0.0))] = 0.0

    def question(self, service: GenerationService) -> GenerationRequest:
        service.tokenizer.check_fits(self.prompt, "prompt")
        prompt = Prompt(service.tokenizer.encode(self.prompt, "prompt", add_special_tokens=True))
        return self.continuing([prompt], self.max_new_tokens, FieldNames(max_tokens="max_new_tokens"), None, service)


class LlmGenerateReply(Reply[LlmGenerateRequest]):
    request_type = LlmGenerateRequest

    def whole(self, deltas: list[Delta]) -> Json:
        answer = fold(deltas)
        return {
            "prompt": self.request.prompt,
            "prompt_tokens": self.trace.prompt_tokens,
            "generated_token_ids": answer.token_ids,
            "text": answer.text,
            "decode_tokens": len(answer.token_ids),
            "pipeline": [[rank.device for rank in stage] for stage in self.trace.nodes[-1].pipeline],
        }
