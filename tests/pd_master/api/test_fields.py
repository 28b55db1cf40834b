"""A field that one route takes is never ignored by another, and `docs/api.md` names every field."""

from pathlib import Path

import pytest

from pd_master.api.dialects.chat import ChatRequest
from pd_master.api.dialects.completions import CompletionRequest
from pd_master.api.dialects.lightllm import LightLlmParameters, LightLlmRequest
from pd_master.api.dialects.llm_generate import LlmGenerateRequest
from pd_master.api.dialects.responses_request import ResponsesRequest
from pd_master.api.fields import unsupported

BODIES = [ChatRequest, CompletionRequest, ResponsesRequest, LightLlmRequest, LightLlmParameters, LlmGenerateRequest]
FIELDS = {name for body in BODIES for name in body.model_fields} - {"stop_id_sequences"}
PROMPTS = {"prompt", "messages", "input", "inputs"}  # a route refuses a body that lacks its own
HARMLESS = {"model", "metadata", "include", "stream_options", "parallel_tool_calls", "priority", "store"}


def test_each_field_that_changes_an_answer_is_refused_where_it_is_not_implemented():
    assert unsupported._ON_OTHER_ROUTES.keys() >= FIELDS - PROMPTS - HARMLESS


@pytest.mark.parametrize(
    "names",
    [FIELDS, {*unsupported._ON_NO_ROUTE, *unsupported.MESSAGE_FIELDS, *unsupported.TOOL_FIELDS}],
    ids=["taken", "refused"],
)
def test_the_manual_names_each_field(names):
    manual = (Path(__file__).parents[3] / "docs/api.md").read_text()
    assert [name for name in names if not any(f"{mark}{name}" in manual for mark in "`{")] == []
