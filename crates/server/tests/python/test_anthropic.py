"""Anthropic's own Python client against a live server."""

import json
from collections.abc import Iterator

import anthropic
import pydantic
import pytest
from harness import KEY, Server, user
from scripted import CONTEXT, MODEL, call, serve_scripted, think

SCRIPT = {
    "Error: no such city": "I could not look.",
    "sunny in Paris": "Take a hat.",
    "weather": think("I should look.") + call("weather", city="Paris"),
    "Book a trip": json.dumps({"city": "Oslo", "days": 2}),
    "Count": "One, two, three.",
}
WEATHER_TOOL = {
    "name": "weather",
    "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
REQUEST = {"model": MODEL, "max_tokens": 200}
WEATHER_REQUEST = {**REQUEST, "tools": [WEATHER_TOOL], "thinking": {"type": "adaptive"}}


class Trip(pydantic.BaseModel):
    city: str
    days: int


def connect(server: Server, key: str = KEY) -> anthropic.Anthropic:
    return anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{server.port}",
        api_key=key,
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    )


@pytest.fixture(scope="module")
def server() -> Iterator[Server]:
    with serve_scripted(SCRIPT) as server:
        yield server


@pytest.fixture
def client(server: Server) -> anthropic.Anthropic:
    return connect(server)


@pytest.mark.parametrize(
    ("result", "answer"),
    [
        ({"content": [{"type": "text", "text": "sunny in Paris"}]}, "Take a hat."),
        ({"content": "no such city", "is_error": True}, "I could not look."),
    ],
)
def test_a_tool_round_trip(client: anthropic.Anthropic, result: dict, answer: str) -> None:
    messages = user("What is the weather?")
    reply = client.messages.create(messages=messages, **WEATHER_REQUEST)
    anthropic.types.Message.model_validate(reply.to_dict())
    thinking, tool_use = reply.content
    assert thinking.thinking == "I should look."
    assert (tool_use.name, tool_use.input, reply.stop_reason) == ("weather", {"city": "Paris"}, "tool_use")

    messages.append({"role": "assistant", "content": reply.content})
    messages.append(
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": tool_use.id, **result}]}
    )
    reply = client.messages.create(messages=messages, **WEATHER_REQUEST)
    assert (reply.content[0].text, reply.stop_reason) == (answer, "end_turn")


def test_the_streaming_helper_builds_the_message(client: anthropic.Anthropic) -> None:
    messages = user("What is the weather?")
    with client.messages.stream(messages=messages, **WEATHER_REQUEST) as stream:
        pieces = [event.partial_json for event in stream if event.type == "input_json"]
        reply = stream.get_final_message()
    assert len(pieces) > 1
    assert json.loads("".join(pieces)) == reply.content[1].input == {"city": "Paris"}
    assert reply.content[0].thinking == "I should look."
    assert reply.stop_reason == "tool_use"

    counted = client.messages.count_tokens(
        model=MODEL, messages=messages, tools=[WEATHER_TOOL], thinking={"type": "adaptive"}
    )
    assert counted.input_tokens == reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def test_the_text_stream_ends_at_a_stop_sequence(client: anthropic.Anthropic) -> None:
    with client.messages.stream(messages=user("Count"), stop_sequences=[", three"], **REQUEST) as stream:
        assert "".join(stream.text_stream) == "One, two"
        reply = stream.get_final_message()
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", ", three")


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner(client: anthropic.Anthropic, stream: bool) -> None:
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """The weather in a city."""
        return f"sunny in {city}"

    runner = client.beta.messages.tool_runner(
        messages=user("What is the weather?"), tools=[weather], stream=stream, **REQUEST
    )
    assert runner.until_done().content[0].text == "Take a hat."


def test_structured_output(client: anthropic.Anthropic) -> None:
    reply = client.messages.parse(messages=user("Book a trip"), output_format=Trip, **REQUEST)
    assert reply.parsed_output == Trip(city="Oslo", days=2)


def test_the_schema_and_a_forced_tool_overrule_the_model(client: anthropic.Anthropic) -> None:
    schema = {
        "type": "object",
        "properties": {"n": {"const": 7}},
        "required": ["n"],
        "additionalProperties": False,
    }
    output_config = {"format": {"type": "json_schema", "schema": schema}}
    reply = client.messages.create(messages=user("Count"), output_config=output_config, **REQUEST)
    assert json.loads(reply.content[0].text) == {"n": 7}

    reply = client.messages.create(
        messages=user("Count"),
        tools=[{"name": "pick", "input_schema": schema, "strict": True}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        **REQUEST,
    )
    assert [block.input for block in reply.content] == [{"n": 7}]


def test_errors_raise_the_clients_exceptions(server: Server, client: anthropic.Anthropic) -> None:
    with pytest.raises(anthropic.AuthenticationError):
        connect(server, key="wrong").messages.create(messages=user("Count"), **REQUEST)
    # The template prints only the start of each message, so the conversation needs many.
    exchange = [*user("a" * 100), {"role": "assistant", "content": "b" * 100}]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(messages=exchange * (CONTEXT // 200) + user("Count"), **REQUEST)
