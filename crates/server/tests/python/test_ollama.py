"""Ollama's own client, unmodified, against `weftline serve`."""

import datetime
import json
import math
import shutil

import ollama
import pydantic
import pytest
from harness import KEY, TINY, TINY_FLAGS, Server, serve, user, wait_until
from scripted import MODEL, WEATHER_SCRIPT, serve_scripted

GREEDY = {"temperature": 0, "num_predict": 12}


def connect(server: Server, key: str = KEY) -> ollama.Client:
    headers = {"Authorization": f"Bearer {key}"}
    return ollama.Client(f"http://127.0.0.1:{server.port}", headers=headers, trust_env=False)


@pytest.fixture(scope="module")
def scripted():
    with serve_scripted(WEATHER_SCRIPT) as server:
        yield connect(server)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The models `first` and `second`, which have the same random weights."""
    folder = tmp_path_factory.mktemp("models")
    files = [shutil.copy(TINY, folder / f"{name}.gguf") for name in ["first", "second"]]
    with serve(*files, *TINY_FLAGS, "--name", "first", "--name", "second") as server:
        yield server


@pytest.fixture
def client(server):
    return connect(server)


def weather(city: str) -> str:
    """Tells the weather.

    Args:
        city: The city's name.
    """
    return f"It is sunny in {city}."


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip(scripted, stream):
    def reply(messages):
        response = scripted.chat(f"{MODEL}:latest", messages, tools=[weather], think=True, stream=stream)
        pieces = [chunk.message for chunk in response] if stream else [response.message]
        return ollama.Message(
            role="assistant",
            content="".join(piece.content for piece in pieces),
            thinking="".join(piece.thinking or "" for piece in pieces),
            tool_calls=[call for piece in pieces for call in piece.tool_calls or []],
        )

    messages = user("How is the weather?")
    asked = reply(messages)
    assert (asked.thinking, asked.content) == ("I need the tool.", "One moment.")
    [call] = asked.tool_calls
    result = {"role": "tool", "tool_name": call.function.name, "content": weather(**call.function.arguments)}
    assert reply([*messages, asked, result]).content == "Take a hat."


def test_format_constrains_the_answer(client):
    class Verdict(pydantic.BaseModel):
        is_safe: bool

    options = {"seed": 1, "num_predict": 500}
    response = client.chat("first", user("Hi"), format=Verdict.model_json_schema(), options=options)
    Verdict.model_validate_json(response.message.content)
    assert client.generate("first", "Hi", format="json", options=GREEDY).response.startswith("{")


def test_options_reach_the_sampler(client):
    def generate(**options):
        return client.generate("first", "Hi", options={"num_predict": 12, "temperature": 1.5, **options})

    response = generate(seed=1)
    assert (response.done_reason, response.eval_count) == ("length", 12)
    assert response.total_duration > response.eval_duration > 1
    assert generate(seed=1, num_ctx=4, num_gpu=0, mirostat=0).response == response.response
    assert generate(seed=2).response != response.response
    assert generate(seed=2, top_k=1).response == generate(temperature=0).response


def test_stop_and_no_limit(scripted):
    response = scripted.generate(MODEL, "sunny in Paris", options={"stop": [" hat"], "num_predict": -1})
    assert (response.response, response.done_reason) == ("Take a", "stop")


def test_generate_is_a_chat_that_its_context_continues(client):
    messages = [{"role": "system", "content": "Be brief."}, *user("Hi")]
    chat = client.chat("first", messages, options=GREEDY)
    first = client.generate("first", "Hi", system="Be brief.", options=GREEDY)
    assert first.response == chat.message.content

    *_, last = client.generate("first", "Hi", system="Be brief.", options=GREEDY, stream=True)
    assert last.context == first.context
    second = client.generate("first", "More", context=first.context, options=GREEDY)
    chat = client.chat("first", [*messages, chat.message, *user("More")], options=GREEDY)
    assert (second.response, second.prompt_eval_count) == (chat.message.content, chat.prompt_eval_count)


def test_log_probabilities(client):
    response = client.generate("first", "Hi", raw=True, logprobs=True, top_logprobs=2, options=GREEDY)
    assert len(response.logprobs) == 12
    for entry in response.logprobs:
        best, second = entry.top_logprobs
        assert 0 > entry.logprob == best.logprob >= second.logprob


def test_embeddings(server, client):
    response = client.embed("first:latest", ["Hello", "World"])
    expected = server.client().embeddings.create(model="first", input=["Hello", "World"])
    assert response.embeddings == [pytest.approx(item.embedding) for item in expected.data]
    assert response.prompt_eval_count == expected.usage.prompt_tokens
    assert len(client.embed("first", "Hello", dimensions=4).embeddings[0]) == 4

    vector = client.embeddings("first", "Hello").embedding
    length = math.hypot(*vector)
    assert length != pytest.approx(1, abs=0.01)
    assert [value / length for value in vector] == pytest.approx(response.embeddings[0], abs=1e-6)


def test_a_long_text_is_cut_unless_truncate_is_off():
    with serve(TINY, "--name", "short", "--backend", "cpu", "-c", "64") as server:
        client = connect(server)
        for text in ["1 " * 60, "1 " * 5000]:
            assert client.embed("short", text).prompt_eval_count == 64
            with pytest.raises(ollama.ResponseError, match="64"):
                client.embed("short", text, truncate=False)
        assert 60 < client.embed("short", "語" * 100).prompt_eval_count <= 64
        with pytest.raises(ollama.ResponseError, match="no model `other`"):
            client.embed("other", "Hello")


def test_models_are_listed_and_shown(client, scripted):
    first, second = client.list().models
    assert (first.model, second.model) == ("first:latest", "second:latest")
    assert (first.size, first.details.family) == (TINY.stat().st_size, "llama")
    assert first.digest[:12] != second.digest[:12]

    shown = client.show("first:latest")
    assert shown.capabilities == ["completion", "tools"]
    assert shown.modelinfo["llama.context_length"] == 2048
    assert shown.modelinfo["llama.block_count"] > 0
    assert scripted.show(MODEL).capabilities == ["completion", "tools", "thinking"]


def test_a_code_model_can_insert(tmp_path):
    folder = shutil.copytree(TINY.parent / "hf", tmp_path / "coder")
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary = tokenizer["model"]["vocab"]
    for name in ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]:
        tokenizer["model"]["merges"].pop()
        token_id = vocabulary.pop(max(vocabulary, key=vocabulary.get))
        tokenizer["added_tokens"].append({"id": token_id, "content": name, "special": True})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with serve(folder, "--backend", "cpu") as server:
        client = connect(server)
        assert client.show("coder").capabilities == ["completion", "insert"]
        assert client.generate("coder", "a = ", suffix="\nb", options=GREEDY).eval_count > 0


def test_keep_alive_loads_and_unloads(client):
    def minutes_left():
        now = datetime.datetime.now(datetime.UTC)
        loaded = [model for model in client.ps().models if model.model == "second:latest"]
        return next(((model.expires_at - now).total_seconds() / 60 for model in loaded), None)

    assert minutes_left() is None
    assert client.generate("second", keep_alive="1h30m").done_reason == "load"
    assert 80 < minutes_left() <= 90
    assert client.chat("second", keep_alive=-1).done_reason == "load"
    assert minutes_left() > 1e6
    assert client.generate("second", keep_alive=0).done_reason == "unload"
    wait_until(lambda: minutes_left() is None)
    assert client.chat("second", user("Hi"), keep_alive="0s", options=GREEDY).eval_count == 12
    wait_until(lambda: minutes_left() is None)


def test_errors_have_ollamas_shape(server, client):
    for request, status, cause in [
        (lambda: client.chat("third", user("Hi")), 404, "no model `third`"),
        (lambda: list(client.chat("third", user("Hi"), stream=True)), 404, "no model `third`"),
        (lambda: client.show("third"), 404, "no model `third`"),
        (lambda: client.pull("third"), 404, "does not pull"),
        (lambda: client.create("third", from_="first"), 404, "give it to `weftline serve`"),
        (lambda: connect(server, "wrong").list(), 401, "API key"),
    ]:
        with pytest.raises(ollama.ResponseError) as raised:
            request()
        assert raised.value.status_code == status
        assert cause in raised.value.error
        assert not raised.value.error.startswith("{")
