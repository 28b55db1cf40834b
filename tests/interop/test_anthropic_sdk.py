import anthropic
import pytest

WEATHER = {
    "name": "get_temperature",
    "description": "The temperature in a city",
    "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


@pytest.fixture(scope="module")
def client(cluster):
    with anthropic.Anthropic(base_url=cluster.url, api_key="none", max_retries=0) as client:
        yield client


def test_a_streamed_call_and_its_result_lead_to_an_answer_from_the_cache(client, cluster):
    messages = [{"role": "user", "content": "What is the temperature in Lisbon?"}]
    request = {"model": cluster.model, "messages": messages, "tools": [WEATHER]}
    greedy = {"max_tokens": 60, "extra_body": {"temperature": 0}}
    with client.messages.stream(**request, **greedy, tool_choice={"type": "tool", "name": WEATHER["name"]}) as stream:
        first = stream.get_final_message()
    (call,) = first.content
    assert (first.stop_reason, call.input) == ("tool_use", {"city": "Lisbon"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "It is 23 degrees."}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = client.messages.create(**request, **greedy)
    assert "23" in second.content[0].text
    usage = second.usage
    assert usage.cache_read_input_tokens > 0
    assert client.messages.count_tokens(**request).input_tokens == usage.input_tokens + usage.cache_read_input_tokens


def test_the_model_is_listed(client, cluster):
    assert [model.display_name for model in client.models.list()] == [cluster.model, "local"]
