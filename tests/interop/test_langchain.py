from typing import Literal

import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAI


class Capital(pydantic.BaseModel):
    """A country's capital."""

    city: str
    continent: Literal["Africa", "Asia", "Europe"]


class Reading(pydantic.BaseModel):
    degrees: int


@tool
def get_temperature(city: str) -> str:
    """Says how warm it is in a city."""
    return f"It is 23 degrees in {city}."


@pytest.fixture(params=[False, True], ids=["chat", "responses"])
def chat(request, cluster):
    options = {"temperature": 0, "max_tokens": 80, "stream_usage": True, "use_responses_api": request.param}
    return ChatOpenAI(model=cluster.model, base_url=f"{cluster.url}/v1", api_key="none", **options)


def test_a_stream_adds_up_to_the_whole_answer(chat):
    first, *rest = chat.stream("What is the capital of France?")
    streamed, whole = sum(rest, first), chat.invoke("What is the capital of France?")
    assert "Paris" in streamed.text == whole.text
    assert streamed.usage_metadata["total_tokens"] == whole.usage_metadata["total_tokens"]


def test_a_tool_is_called_and_its_result_used(chat):
    messages = [HumanMessage("How warm is it in Lisbon?")]
    calling = chat.bind_tools([get_temperature], tool_choice="any")
    first, *rest = calling.stream(messages)
    for reply in (sum(rest, first), calling.invoke(messages)):
        assert [(call["name"], call["args"]) for call in reply.tool_calls] == [("get_temperature", {"city": "Lisbon"})]
    messages += [reply, get_temperature.invoke(reply.tool_calls[0])]
    assert chat.with_structured_output(Reading).invoke(messages) == Reading(degrees=23)


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output_is_parsed(method, chat):
    answer = chat.with_structured_output(Capital, method=method).invoke("Name the capital of France and its continent.")
    assert answer == Capital(city="Paris", continent="Europe")


def test_the_completion_model_takes_a_batch(cluster):
    llm = OpenAI(model=cluster.model, base_url=f"{cluster.url}/v1", api_key="none", temperature=0, max_tokens=3)
    assert [text.split()[0].strip(".,") for text in llm.batch(["The capital of France is", "One, two, three,"])] == [
        "Paris",
        "four",
    ]
