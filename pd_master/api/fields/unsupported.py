"""The fields that a route does not take. None is dropped in silence.

One that would change the output is refused, unless it has a value that changes nothing. These tables cover the fields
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

logger = logging.getLogger(__name__)

IGNORED_HEADER = "X-Ignored-Fields"
_MAX_NAMES, _MAX_NAME_CHARACTERS = 20, 64


class UnsupportedFieldRule(NamedTuple):
    neutral: tuple[object, ...] = ()  # the values that change nothing
    instead: str = ""  # Baton's own field for the purpose


def _fields(names: str, *neutral: object, instead: str = "") -> dict[str, UnsupportedFieldRule]:
    return dict.fromkeys(names.split(), UnsupportedFieldRule(neutral, instead))


_ON_OTHER_ROUTES = {
    **_fields("max_tokens max_completion_tokens max_new_tokens max_output_tokens n_predict"),
    **_fields("add_special_tokens do_sample instructions seed temperature"),
    **_fields("background continue_final_message echo ignore_eos logprobs stream", False),
    **_fields("return_details return_node_ids return_token_ids", False),
    **_fields("add_generation_prompt skip_special_tokens", True),
    **_fields("frequency_penalty presence_penalty min_p top_logprobs min_tokens min_new_tokens", 0),
    **_fields("n n_cmpl best_of repetition_penalty repeat_penalty top_p", 1),
    **_fields("cache_salt extra_key regular_constraint", ""),
    **_fields("regex guided_regex ebnf grammar guided_grammar json_schema guided_json guided_choice", ""),
    **_fields("stop stop_sequences stop_token_ids tools", []),
    **_fields("backend_options chat_template_kwargs logit_bias parameters structured_outputs text", {}),
    **_fields("multimodal_params", {}, {"images": []}, {"images": [], "audios": []}),
    **_fields("reasoning", {}),
    **_fields("reasoning_effort previous_response_id"),
    **_fields("system", "", []),
    **_fields("output_config output_format", {}),
    **_fields(
        "thinking_budget reasoning_budget reasoning_budget_tokens thinking_budget_tokens thinking_token_budget", -1
    ),
    **_fields("response_format", {"type": "text"}),
    **_fields("tool_choice", "none", "auto"),
    **_fields("top_k", 0, -1),
}
# These would change the prompt, so the routes that only tokenize refuse them too.
PROMPT_FIELDS = {
    **_fields("chat_template generation_prompt input_prefix input_suffix input_extra", "", []),
    **_fields("documents", []),
    **_fields("functions", [], instead="tools"),
    **_fields("enable_thinking think thinking", instead="chat_template_kwargs"),
    **_fields("input_ids", instead="token ids as the prompt"),
    **_fields("input_embeds prompt_embeds truncate_prompt_tokens min_dynamic_patch max_dynamic_patch"),
    **_fields("image_data video_data audio_data", [], instead="a message's parts"),
    **_fields("images_config media_io_kwargs mm_processor_kwargs", {}),
    **_fields("previous_input_messages", [], instead="input"),
    **_fields("add_special", instead="add_special_tokens"),
    **_fields("parse_special", True),
}
_ON_NO_ROUTE = {
    **PROMPT_FIELDS,
    # OpenAI's
    **_fields("audio conversation max_tool_calls web_search_options"),
    **_fields("function_call", "none", "auto", instead="tool_choice"),
    **_fields("modalities", ["text"]),
    **_fields("suffix", ""),
    # Other weights, and state on the server
    **_fields("lora lora_id lora_path", "", []),
    **_fields("session_params", {}),
    # Other ways to sample
    **_fields("dry_multiplier dynatemp_range mirostat xtc_probability", 0),
    **_fields("length_penalty tfs_z typ_p typical_p", 1),
    **_fields("input_penalty use_beam_search watermark watermarking", False),
    **_fields("adaptive_target", -1),
    **_fields("top_n_sigma", -1, 0),
    **_fields("min_keep", 0, 1),
    **_fields("repeat_last_n", -1, 64),
    **_fields("exponential_decay_length_penalty", [1, 1]),
    **_fields("custom_logit_processor logits_processors samplers", "", []),
    **_fields("custom_params vllm_xargs", {}),
    **_fields("sampling_params", {}, instead="parameters"),
    **_fields("sampling_seed", instead="seed"),
    **_fields("allowed_token_ids", instead="logit_bias"),
    **_fields("bad_words", [], instead="logit_bias"),
    # Other constraints and stop conditions
    **_fields("disable_additional_properties disable_any_whitespace grammar_lazy", False),
    **_fields("structural_tag whitespace_pattern", instead="structured_outputs"),
    **_fields("stop_regex", "", [], instead="stop"),
    **_fields("include_stop_str_in_output no_stop_trim print_eos_token", False),
    **_fields("n_indent t_max_predict_ms", -1, 0),
    **_fields("repetition_detection"),
    # Other replies
    **_fields("include_reasoning parse_tool_calls separate_reasoning", True),
    **_fields("reasoning_format", "auto", "deepseek"),
    **_fields("post_sampling_probs return_hidden_states return_routed_experts return_tokens_as_token_ids", False),
    **_fields("n_probs return_logprob logprob_token_ids", 0, [], instead="logprobs"),
    **_fields("prompt_logprobs", instead="echo and logprobs"),
    **_fields("return_full_text", False, instead="echo"),
}
MESSAGE_FIELDS = {
    **_fields("audio"),
    **_fields("function_call", instead="tool_calls"),
    **_fields("prefix", False, instead="continue_final_message"),
    **_fields("tools", [], instead="the request's tools"),
}
TOOL_FIELDS = _fields("defer_loading", False)

# Other servers' names for fields of ours. Clients that serve several of them send both.
_SYNONYMS = {"extra_key": "cache_salt", "n_cmpl": "n", "repeat_penalty": "repetition_penalty"}
# Groups of fields with the same purpose. A refusal suggests the first field of the group that the route does take.
_CONSTRAINT_FIELDS = "structured_outputs", "response_format", "guided_choice"
_EQUIVALENTS = (
    ("max_tokens", "max_output_tokens", "max_new_tokens", "max_completion_tokens", "n_predict"),
    (*_CONSTRAINT_FIELDS, "guided_json", "json_schema"),
    (*_CONSTRAINT_FIELDS, "regular_constraint", "regex", "guided_regex"),
    (*_CONSTRAINT_FIELDS, "guided_grammar", "grammar", "ebnf"),
    *((ours, theirs) for theirs, ours in _SYNONYMS.items()),
    ("reasoning_effort", "reasoning"),
)


class RejectsUnsupported(JsonBody):
    """A JSON object in which a field that `refused` lists gets an error, unless the class declares that field."""

    refused: ClassVar[Mapping[str, UnsupportedFieldRule]] = _ON_OTHER_ROUTES | _ON_NO_ROUTE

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
                equivalents = (other for group in _EQUIVALENTS if name in group for other in group)
                own = next((other for other in equivalents if other in type(self).model_fields), refusal.instead)
                raise unsupported(name, elsewhere=name in _ON_OTHER_ROUTES, instead=own)
        return self


def unsupported(name: str, *, elsewhere: bool = False, instead: str = "") -> RequestError:
    problem = "Baton does not implement this parameter" + " in this place" * elsewhere
    return invalid(name, f"{problem}; use {instead}" if instead else problem, "unsupported_parameter")


def ignored_fields_header(body: JsonBody) -> dict[str, str]:
    """Returns the header that lists a body's unknown fields, if any. A client chose the names, so they are escaped."""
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
        extra, known = value.model_extra or {}, value.refused if isinstance(value, RejectsUnsupported) else ()
        yield from (path + name for name in extra if name not in known)
        for name in value.model_fields_set - extra.keys():
            yield from _unknown_in(getattr(value, name), f"{path}{name}.")


@lru_cache(maxsize=1024)
def _log_once(listing: str) -> None:
    """The cache keeps the log short, since a client sends the same fields with every request."""
    logger.warning("a request has fields that Baton ignores: %s", listing)
