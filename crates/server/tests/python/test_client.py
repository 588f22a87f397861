"""OpenAI's own client against a live server."""

import enum
import json
import signal
import typing

import openai
import pydantic
import pytest
from harness import serve_tiny, user

# Token 1 would end the reply.
ENDLESS = {"model": "any", "logit_bias": {"1": -100}}


class Way(enum.StrEnum):
    UP = "up"
    DOWN = "down"


class Step(pydantic.BaseModel):
    way: Way
    floors: int = pydantic.Field(ge=1, le=9)


class Route(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=5)
    steps: list[Step] = pydantic.Field(min_length=1, max_length=2)
    lift: typing.Literal["a", "b"] | None


@pytest.fixture(scope="module")
def server():
    with serve_tiny() as server:
        yield server


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client


def test_models(client):
    [model] = client.models.list()
    assert model.id == client.models.retrieve(model.id).id == "model.gguf"


def test_a_stream_joins_to_the_whole_reply(client):
    parts = [{"type": "text", "text": "Name"}, {"type": "text", "text": "a river."}]
    request = {**ENDLESS, "seed": 1, "max_completion_tokens": 20, "logprobs": True, "top_logprobs": 3}
    whole = client.chat.completions.create(messages=user("Name\na river."), **request)
    options = {"include_usage": True}
    chunks = list(
        client.chat.completions.create(messages=user(parts), stream=True, stream_options=options, **request)
    )
    for reply in [whole, *chunks]:
        type(reply).model_validate(reply.to_dict())
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert "".join(choice.delta.content or "" for choice in choices) == whole.choices[0].message.content
    tokens = [token for choice in choices if choice.logprobs for token in choice.logprobs.content]
    assert tokens == whole.choices[0].logprobs.content
    assert [len(token.top_logprobs) for token in tokens] == [3] * 20
    assert choices[-1].finish_reason == "length"
    assert chunks[-1].usage.total_tokens == whole.usage.prompt_tokens + 20


def test_completions(client):
    request = {**ENDLESS, "prompt": "Once", "temperature": 0}
    whole = client.completions.create(**request)
    streamed = [chunk.choices[0].text for chunk in client.completions.create(stream=True, **request)]
    assert "".join(streamed) == whole.choices[0].text
    assert whole.usage.completion_tokens == 16


def test_parse_with_a_pydantic_model(client):
    reply = client.chat.completions.parse(model="any", messages=user("Plan."), response_format=Route, n=4)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Route] * 4


def test_a_tool_is_called_and_answered(client):
    tools = [openai.pydantic_function_tool(Route), openai.pydantic_function_tool(Step)]
    named = {"type": "function", "function": {"name": "Step"}}
    request = {"model": "any", "messages": user("Go."), "tools": tools}
    with client.chat.completions.stream(tool_choice=named, **request) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert call.function.parsed_arguments == Step(**json.loads(call.function.arguments))

    request["messages"] += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Done"}]
    reply = client.chat.completions.parse(tool_choice="required", parallel_tool_calls=False, **request)
    [call] = reply.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Route | Step)
    reply = client.chat.completions.create(tool_choice="none", max_tokens=5, **request)
    assert reply.choices[0].message.tool_calls is None


def test_errors(server, client):
    with pytest.raises(openai.BadRequestError) as long:
        client.chat.completions.create(model="any", messages=user("7" * 3000), stream=True)
    assert (long.value.code, long.value.type) == ("context_length_exceeded", "invalid_request_error")
    with pytest.raises(openai.BadRequestError) as unsupported:
        client.completions.create(model="any", prompt="a", best_of=2)
    assert unsupported.value.param == "best_of"
    with pytest.raises(openai.APIStatusError) as large:
        client.completions.create(model="any", prompt="a" * 20_000_000)
    assert large.value.status_code == 413
    with pytest.raises(openai.AuthenticationError):
        server.client("wrong").models.list()


def test_sigterm_drains():
    with serve_tiny() as server:
        stream = server.client().completions.create(prompt="a", max_tokens=1000, stream=True, **ENDLESS)
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0
