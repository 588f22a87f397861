"""The Responses API, through OpenAI's own client."""

from collections.abc import Iterator

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from scripted import MODEL, WEATHER_SCRIPT, call, serve_scripted


class Weather(pydantic.BaseModel):
    city: str


class Trip(pydantic.BaseModel):
    city: str
    days: int


TOOLS = [{"type": "function", "name": "weather", "parameters": Weather.model_json_schema()}]
PARSED_TOOLS = [openai.pydantic_function_tool(Weather, name="weather")]
QUESTION = {"role": "user", "content": "What is the weather?"}


@pytest.fixture(scope="module")
def client() -> Iterator[openai.OpenAI]:
    with serve_scripted({**WEATHER_SCRIPT, "Edit": call("patch", input="+a\n-b")}) as server:
        yield server.client()


def test_a_tool_is_called_and_answered(client: openai.OpenAI) -> None:
    first = client.responses.parse(
        model=MODEL, instructions="Be brief.", input=[QUESTION], tools=PARSED_TOOLS
    )
    reasoning, _, tool_call = first.output
    assert reasoning.summary[0].text == "I need the tool."
    assert first.output_text == "One moment."
    assert tool_call.parsed_arguments == Weather(city="Paris")

    result = {"type": "function_call_output", "call_id": tool_call.call_id, "output": "sunny in Paris"}
    history = [QUESTION, *first.output, result]
    second = client.responses.create(model=MODEL, input=history, tools=TOOLS)
    assert (second.status, second.output_text) == ("completed", "Take a hat.")
    counted = client.responses.input_tokens.count(model=MODEL, input=history, tools=TOOLS)
    assert counted.input_tokens == second.usage.input_tokens


def test_the_stream_helper_gathers_a_call(client: openai.OpenAI) -> None:
    with client.responses.stream(model=MODEL, input=[QUESTION], tools=PARSED_TOOLS) as stream:
        deltas = [event for event in stream if event.type == "response.function_call_arguments.delta"]
        response = stream.get_final_response()
    assert len(deltas) > 1
    assert deltas[-1].snapshot == response.output[-1].arguments
    assert response.output[-1].parsed_arguments == Weather(city="Paris")


@pytest.mark.parametrize("text", ["What is the weather?", "Edit the file."])
@pytest.mark.parametrize("limit", [None, 2])
def test_responses_and_events_fit_the_clients_types(
    client: openai.OpenAI, text: str, limit: int | None
) -> None:
    tools = [
        {"type": "function", "name": "weather"},
        {"type": "custom", "name": "patch"},
        {"type": "web_search"},
    ]
    request = {"model": MODEL, "input": text, "tools": tools, "max_output_tokens": limit}
    status = "incomplete" if limit else "completed"
    assert Response.model_validate(client.responses.create(**request).to_dict()).status == status

    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    events = [
        adapter.validate_python(event.to_dict()) for event in client.responses.create(**request, stream=True)
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == f"response.{status}"


def test_structured_output(client: openai.OpenAI) -> None:
    response = client.responses.parse(model=MODEL, input="Plan a trip.", text_format=Trip)
    assert response.output_parsed == Trip(city="Rome", days=3)


def test_a_previous_response_is_refused_by_name(client: openai.OpenAI) -> None:
    first = client.responses.create(model=MODEL, input="Plan a trip.", store=True)
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(model=MODEL, input="And then?", previous_response_id=first.id)
    assert (refusal.value.param, refusal.value.code) == ("previous_response_id", "unsupported_parameter")
