"""No parameter that would change the answer is ignored: where a route lacks one, it is refused."""

from typing import Self

from pydantic import model_validator

from pd_master.api.bodies import Schema
from pd_master.errors import invalid

# Each with the values that change nothing.
_ON_OTHER_ROUTES: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "add_special_tokens": (),
    "best_of": (1,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "guided_grammar": (),
    "guided_json": (),
    "ignore_eos": (False,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "max_tokens": (),
    "min_p": (0,),
    "min_tokens": (0,),
    "n": (1,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "seed": (),
    "stop": ([],),
    "stop_token_ids": ([],),
    "stream": (False,),
    "structured_outputs": ({},),
    "temperature": (),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_k": (0, -1),
    "top_logprobs": (0,),
    "top_p": (1,),
}
_ON_NO_ROUTE: dict[str, tuple[object, ...]] = {
    # OpenAI's
    "audio": (),
    "background": (False,),
    "conversation": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "previous_response_id": (),
    "reasoning_effort": (),
    "suffix": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM's, llama.cpp's and LightLLM's
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "disable_additional_properties": (False,),
    "disable_any_whitespace": (False,),
    "documents": ([],),
    "exponential_decay_length_penalty": ([1, 1],),
    "grammar": ("",),
    "guided_choice": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "input_penalty": (False,),
    "json_schema": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "mirostat": (0,),
    "multimodal_params": ({}, {"images": []}),
    "print_eos_token": (False,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repeat_penalty": (1,),
    "structural_tag": (),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "whitespace_pattern": (),
}


class Options(Schema):
    @model_validator(mode="after")
    def _refuse_what_is_not_implemented(self) -> Self:
        extra = self.model_extra or {}
        for table, where in ((_ON_OTHER_ROUTES, " here"), (_ON_NO_ROUTE, "")):
            for name in sorted(table.keys() & extra.keys()):
                if extra[name] not in table[name]:
                    raise invalid(name, f"Baton does not implement this parameter{where}", "unsupported_parameter")
        return self
