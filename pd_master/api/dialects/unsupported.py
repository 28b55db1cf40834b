"""No parameter that would change the answer is ignored: where a route lacks one, it is refused."""

from typing import Self

from pydantic import model_validator

from pd_master.api.bodies import Schema
from pd_master.errors import RequestError, invalid

# Each with the values that change nothing.
_ON_OTHER_ROUTES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["max_tokens", "max_completion_tokens", "max_new_tokens", "max_output_tokens"], ()),
    **dict.fromkeys(["add_special_tokens", "do_sample", "instructions", "seed", "temperature"], ()),
    **dict.fromkeys(["continue_final_message", "echo", "ignore_eos", "logprobs", "stream"], (False,)),
    **dict.fromkeys(["return_details", "return_node_ids", "return_token_ids"], (False,)),
    **dict.fromkeys(["add_generation_prompt", "skip_special_tokens"], (True,)),
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "min_p", "top_logprobs"], (0,)),
    **dict.fromkeys(["min_tokens", "min_new_tokens"], (0,)),
    **dict.fromkeys(["n", "best_of", "repetition_penalty", "top_p"], (1,)),
    **dict.fromkeys(["cache_salt", "guided_grammar", "guided_json", "regular_constraint"], ("",)),
    **dict.fromkeys(["stop", "stop_sequences", "stop_token_ids", "tools"], ([],)),
    **dict.fromkeys(["chat_template_kwargs", "logit_bias", "parameters", "structured_outputs", "text"], ({},)),
    "backend_options": ({},),
    "multimodal_params": ({}, {"images": []}, {"images": [], "audios": []}),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "top_k": (0, -1),
}
_ON_NO_ROUTE: dict[str, tuple[object, ...]] = {
    # OpenAI's
    "audio": (),
    "background": (False,),
    "conversation": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "max_tool_calls": (),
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
    "print_eos_token": (False,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repeat_penalty": (1,),
    "return_full_text": (False,),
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
        for table, where in ((_ON_OTHER_ROUTES, " in this place"), (_ON_NO_ROUTE, "")):
            for name in sorted(table.keys() & extra.keys()):
                if extra[name] not in table[name]:
                    raise unsupported(name, where)
        return self


def unsupported(name: str, where: str = "") -> RequestError:
    advice = "; use structured_outputs" if name.startswith(("guided_", "grammar")) else ""
    return invalid(name, f"Baton does not implement this parameter{where}{advice}", "unsupported_parameter")
