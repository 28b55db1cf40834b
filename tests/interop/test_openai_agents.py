import agents
import openai
import pytest


@pytest.mark.parametrize("api", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
async def test_an_agent_runs_its_tool_and_answers_from_the_result(api, cluster):
    asked = []

    @agents.function_tool
    def get_temperature(city: str) -> str:
        """The temperature in a city."""
        asked.append(city)
        return "It is 23 degrees."

    agents.set_tracing_disabled(True)
    async with openai.AsyncOpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0) as client:
        settings = agents.ModelSettings(tool_choice="get_temperature", temperature=0, max_tokens=60)
        agent = agents.Agent(
            "weather", model=api(cluster.model, client), tools=[get_temperature], model_settings=settings
        )
        run = agents.Runner.run_streamed(agent, "What is the temperature in Lisbon?")
        assert [event async for event in run.stream_events()]
    assert (asked, "23" in run.final_output) == (["Lisbon"], True)
