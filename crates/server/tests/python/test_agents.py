"""Python's agent frameworks in their default set-up, which uses the Responses API."""

import asyncio
from collections.abc import Iterator

import agents
import pydantic
import pydantic_ai
import pytest
from harness import KEY, Server
from scripted import MODEL, WEATHER_SCRIPT, call, serve_scripted

QUESTION = "What is the weather?"


class Trip(pydantic.BaseModel):
    city: str
    days: int


def weather(city: str) -> str:
    """The weather in a city."""
    return f"sunny in {city}"


@pytest.fixture(scope="module")
def server() -> Iterator[Server]:
    # pydantic-ai asks for structured output as a call of its tool `final_result`.
    script = {**WEATHER_SCRIPT, "Book a trip": call("final_result", city="Oslo", days=2)}
    with serve_scripted(script) as server:
        yield server


@pytest.fixture(autouse=True)
def environment(server: Server, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.port}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_openai_agents() -> None:
    agent = agents.Agent(
        name="Guide", model=MODEL, instructions="Help.", tools=[agents.function_tool(weather)]
    )
    planner = agents.Agent(name="Planner", model=MODEL, output_type=Trip)

    async def converse() -> None:
        whole = await agents.Runner.run(agent, QUESTION)
        assert whole.final_output == "Take a hat."

        streamed = agents.Runner.run_streamed(agent, QUESTION)
        names = [
            event.name async for event in streamed.stream_events() if event.type == "run_item_stream_event"
        ]
        assert {"reasoning_item_created", "tool_called", "tool_output"} <= set(names)
        assert streamed.final_output == "Take a hat."

        history = [*streamed.to_input_list(), {"role": "user", "content": "Plan a trip."}]
        planned = await agents.Runner.run(planner, history)
        assert planned.final_output == Trip(city="Rome", days=3)

    asyncio.run(converse())


def test_pydantic_ai() -> None:
    agent = pydantic_ai.Agent(f"openai:{MODEL}", instructions="Help.", tools=[weather])

    async def converse() -> None:
        whole = await agent.run(QUESTION)
        assert whole.output == "Take a hat."
        assert whole.response.provider_response_id.startswith("resp_")
        assert whole.all_messages()[1].thinking == "I need the tool."

        async with agent.run_stream_events(QUESTION) as stream:
            events = [event async for event in stream]
        assert events[-1].result.output == "Take a hat."

        booked = await agent.run("Book a trip.", message_history=whole.all_messages(), output_type=Trip)
        assert booked.output == Trip(city="Oslo", days=2)

    asyncio.run(converse())
