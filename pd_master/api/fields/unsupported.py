"""The fields that a route does not take. None is dropped in silence.

One that would change the answer is refused, unless it has a value that changes nothing. These tables cover the fields
of OpenAI, vLLM, SGLang, llama.cpp and LightLLM. No table can be complete, so whatever else a body holds is ignored, and
named to the client and in the log.
"""

import logging
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, Self
from urllib.parse import quote

from pydantic import model_validator

from pd_master.api.bodies import JsonBody
from pd_master.api.fields.content import ContentParts
from pd_master.errors import RequestError, invalid

log = logging.getLogger(__name__)

IGNORED_HEADER = "X-Ignored-Fields"
_MAX_NAMES, _MAX_NAME_CHARACTERS = 20, 64


class UnsupportedField(NamedTuple):
    neutral: tuple[object, ...] = ()  # the values that change nothing
    instead: str = ""  # Baton's own field for the purpose


def _each(names: str, *neutral: object, instead: str = "") -> dict[str, UnsupportedField]:
    return dict.fromkeys(names.split(), UnsupportedField(neutral, instead))


_ON_OTHER_ROUTES = {
    **_each("max_tokens max_completion_tokens max_new_tokens max_output_tokens n_predict"),
    **_each("add_special_tokens do_sample instructions seed temperature"),
    **_each("continue_final_message echo ignore_eos logprobs stream", False),
    **_each("return_details return_node_ids return_token_ids", False),
    **_each("add_generation_prompt skip_special_tokens", True),
    **_each("frequency_penalty presence_penalty min_p top_logprobs min_tokens min_new_tokens", 0),
    **_each("n n_cmpl best_of repetition_penalty repeat_penalty top_p", 1),
    **_each("cache_salt extra_key regular_constraint", ""),
    **_each("regex guided_regex ebnf grammar guided_grammar json_schema guided_json guided_choice", ""),
    **_each("stop stop_sequences stop_token_ids tools", []),
    **_each("backend_options chat_template_kwargs logit_bias parameters structured_outputs text", {}),
    **_each("multimodal_params", {}, {"images": []}, {"images": [], "audios": []}),
    **_each("reasoning", {}),
    **_each("response_format", {"type": "text"}),
    **_each("tool_choice", "none", "auto"),
    **_each("top_k", 0, -1),
}
# These would change the prompt, so the routes that only tokenize refuse them too.
OF_THE_PROMPT = {
    **_each("chat_template generation_prompt input_prefix input_suffix input_extra", "", []),
    **_each("documents", []),
    **_each("functions", [], instead="tools"),
    **_each("enable_thinking think thinking", instead="chat_template_kwargs"),
    **_each("input_ids", instead="token ids as the prompt"),
    **_each("input_embeds prompt_embeds truncate_prompt_tokens min_dynamic_patch max_dynamic_patch"),
    **_each("image_data video_data audio_data", [], instead="a message's parts"),
    **_each("images_config media_io_kwargs mm_processor_kwargs", {}),
    **_each("previous_input_messages", [], instead="input"),
    **_each("add_special", instead="add_special_tokens"),
    **_each("parse_special", True),
}
_ON_NO_ROUTE = {
    **OF_THE_PROMPT,
    # OpenAI's
    **_each("audio conversation max_tool_calls previous_response_id reasoning_effort web_search_options"),
    **_each("background", False),
    **_each("function_call", "none", "auto", instead="tool_choice"),
    **_each("modalities", ["text"]),
    **_each("suffix", ""),
    **_each("verbosity", "medium"),
    # Other weights, and state on the server
    **_each("lora lora_id lora_path", "", []),
    **_each("session_params", {}),
    # Other ways to sample
    **_each("dry_multiplier dynatemp_range mirostat xtc_probability", 0),
    **_each("length_penalty tfs_z typ_p typical_p", 1),
    **_each("input_penalty use_beam_search watermark watermarking", False),
    **_each("adaptive_target", -1),
    **_each("top_n_sigma", -1, 0),
    **_each("min_keep", 0, 1),
    **_each("repeat_last_n", -1, 64),
    **_each("exponential_decay_length_penalty", [1, 1]),
    **_each("custom_logit_processor logits_processors samplers", "", []),
    **_each("custom_params vllm_xargs", {}),
    **_each("sampling_params", {}, instead="parameters"),
    **_each("sampling_seed", instead="seed"),
    **_each("allowed_token_ids", instead="logit_bias"),
    **_each("bad_words", [], instead="logit_bias"),
    # Other forms and ends
    **_each("disable_additional_properties disable_any_whitespace grammar_lazy", False),
    **_each("structural_tag whitespace_pattern", instead="structured_outputs"),
    **_each("stop_regex", "", [], instead="stop"),
    **_each("include_stop_str_in_output no_stop_trim print_eos_token", False),
    **_each("n_indent t_max_predict_ms", -1, 0),
    **_each("repetition_detection"),
    **_each("reasoning_budget reasoning_budget_tokens thinking_budget_tokens thinking_token_budget", -1),
    # Other replies
    **_each("include_reasoning parse_tool_calls separate_reasoning", True),
    **_each("reasoning_format", "auto", "deepseek"),
    **_each("post_sampling_probs return_hidden_states return_routed_experts return_tokens_as_token_ids", False),
    **_each("n_probs return_logprob logprob_token_ids", 0, [], instead="logprobs"),
    **_each("prompt_logprobs", instead="echo and logprobs"),
    **_each("return_full_text", False, instead="echo"),
}
OF_A_MESSAGE = {
    **_each("audio"),
    **_each("function_call", instead="tool_calls"),
    **_each("prefix", False, instead="continue_final_message"),
    **_each("tools", [], instead="the request's tools"),
}
OF_A_TOOL = _each("defer_loading", False)

# Other servers' names for fields of ours. Clients that serve several of them send both.
_SYNONYMS = {"extra_key": "cache_salt", "n_cmpl": "n", "repeat_penalty": "repetition_penalty"}
# Fields with one purpose. The refusal of one names the first of its group that the route has.
_FORMS = "structured_outputs", "response_format", "guided_choice"
_KINDRED = (
    ("max_tokens", "max_output_tokens", "max_new_tokens", "max_completion_tokens", "n_predict"),
    (*_FORMS, "guided_json", "json_schema"),
    (*_FORMS, "regular_constraint", "regex", "guided_regex"),
    (*_FORMS, "guided_grammar", "grammar", "ebnf"),
    *((ours, theirs) for theirs, ours in _SYNONYMS.items()),
    ("chat_template_kwargs", "reasoning"),
)


class CheckedFields(JsonBody):
    """A part of a body, in which the fields of `refused` get an error unless it declares them."""

    refused: ClassVar[Mapping[str, UnsupportedField]] = _ON_OTHER_ROUTES | _ON_NO_ROUTE

    @model_validator(mode="before")
    @classmethod
    def _take_synonyms(cls, data: Any) -> Any:
        for theirs in _SYNONYMS.keys() & data.keys() if isinstance(data, dict) else ():
            if (ours := _SYNONYMS[theirs]) in cls.model_fields and data.get(ours) in (None, data[theirs]):
                data = {**data, ours: data[theirs], theirs: None}
        return data

    @model_validator(mode="after")
    def _refuse_what_is_not_implemented(self) -> Self:
        extra = self.model_extra or {}
        for name in sorted(self.refused.keys() & extra.keys()):
            if extra[name] not in (refusal := self.refused[name]).neutral:
                kindred = (other for group in _KINDRED if name in group for other in group)
                own = next((other for other in kindred if other in type(self).model_fields), refusal.instead)
                raise unsupported(name, elsewhere=name in _ON_OTHER_ROUTES, instead=own)
        return self


def unsupported(name: str, *, elsewhere: bool = False, instead: str = "") -> RequestError:
    problem = "Baton does not implement this parameter" + " in this place" * elsewhere
    return invalid(name, f"{problem}; use {instead}" if instead else problem, "unsupported_parameter")


def ignored_fields(body: JsonBody) -> dict[str, str]:
    """The header that names them, if there are any. A name is the client's text, so it is percent-encoded."""
    if not (names := sorted(set(_unknown_in(body, "")))):
        return {}
    shown = [quote(name, safe="[]")[:_MAX_NAME_CHARACTERS] for name in names[:_MAX_NAMES]]
    listing = ", ".join(shown + ["..."] * (len(names) > _MAX_NAMES))
    _log_once(listing)
    return {IGNORED_HEADER: listing}


def _unknown_in(value: object, path: str) -> Iterator[str]:
    if isinstance(value, ContentParts):
        yield from (f"{path[:-1]}[].{key}" for key in value.unknown_keys)
    elif isinstance(value, list) and value and isinstance(value[0], JsonBody):
        for item in value:
            yield from _unknown_in(item, f"{path[:-1]}[].")
    elif isinstance(value, JsonBody):
        extra, known = value.model_extra or {}, value.refused if isinstance(value, CheckedFields) else ()
        yield from (path + name for name in extra if name not in known)
        for name in value.model_fields_set - extra.keys():
            yield from _unknown_in(getattr(value, name), f"{path}{name}.")


@lru_cache(maxsize=1024)
def _log_once(listing: str) -> None:
    """A client sends the same fields each time."""
    log.warning("a request has fields that Baton ignores: %s", listing)
