"""`weftline serve` with several models or none, and its log."""

import concurrent.futures
import contextlib
import json
import os
import pathlib
import random
import re
import shutil
import subprocess
import sys

import pytest
from harness import IS_FULL, KEY, TINY, TINY_FLAGS, serve, serve_tiny, user, wait_until

ARCHITECTURES = ["llama", "qwen3", "lfm2"]
FILES = [TINY.parent.parent / name / "model.gguf" for name in ARCHITECTURES]
NAME_FLAGS = [flag for name in ARCHITECTURES for flag in ["--name", name]]
HEADERS = {"Authorization": f"Bearer {KEY}"}


def post(server, path, body):
    """The status and the text of the response."""
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", path, json.dumps(body), HEADERS)
        response = connection.getresponse()
        return response.status, response.read().decode()


def listed(server):
    return [model.id for model in server.client().models.list()]


def total(server, metric):
    return sum(server.metric(f'{metric}{{model_name="{name}"}}') for name in ARCHITECTURES)


def mixed_requests():
    """Paths and bodies for every model. Their prompts share prefixes, so that the prefix cache is in play."""
    requests = []
    for model in ARCHITECTURES:
        for seed in range(3):
            text = "0123456789" * (2 * seed + 1)
            sampling = {"model": model, "seed": seed, "temperature": 1.5, "max_tokens": 12}
            chat = {**sampling, "messages": user(text)}
            requests += [
                ("/v1/chat/completions", {**chat, "ignore_eos": True}),
                ("/v1/chat/completions", {**chat, "ignore_eos": True, "stream": True}),
                ("/v1/chat/completions", {**chat, "regex": "[a-z]{5,9}"}),
                ("/v1/completions", {**sampling, "prompt": text, "n": 2, "ignore_eos": True}),
                ("/v1/embeddings", {"model": model, "input": text}),
                ("/tokenize", {"model": model, "prompt": text}),
                ("/v1/responses", {**sampling, "input": text, "regex": "[a-z]{5,9}", "store": False}),
                ("/v1/messages", {**chat, "regex": "[a-z]{5,9}"}),
                ("/api/chat", {**chat, "stream": False}),
                ("/api/generate", {**sampling, "prompt": text, "stream": False}),
            ]
    return requests


def answer(server, path, body):
    """What the response says, without its ids, times and counts of cached tokens."""
    status, text = post(server, path, body)
    assert status == 200, text
    if body.get("stream"):
        events = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
        assert events.pop() == "[DONE]"
        chunks = [json.loads(event) for event in events]
        return chunks[0]["model"], "".join(
            chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks
        )
    response = json.loads(text)
    if path == "/v1/responses":
        return response["model"], [item["content"] for item in response["output"]]
    fields = ["choices", "data", "tokens", "content", "message", "response"]
    [content] = [response[field] for field in fields if field in response]
    return response.get("model"), content


def leave_early(server, model):
    body = {"model": model, "messages": user("Hi"), "max_tokens": 1500, "ignore_eos": True, "stream": True}
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), HEADERS)
        if random.random() < 0.5:
            with connection.getresponse() as response:
                response.readline()


def footprint(server):
    """Threads, open files, mapped model files and resident megabytes."""
    folder = pathlib.Path(f"/proc/{server.process.pid}")
    status = (folder / "status").read_text()
    return {
        "threads": int(status.split("Threads:")[1].split()[0]),
        "files": len(list((folder / "fd").iterdir())),
        "mapped": (folder / "maps").read_text().count("model.gguf"),
        "megabytes": int(status.split("VmRSS:")[1].split()[0]) / 1000,
    }


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_mixed_requests_over_three_models_with_room_for_two_lose_nothing_and_leak_nothing():
    count = 2000 if IS_FULL else 200
    requests = mixed_requests()
    expected = []
    for name, file in zip(ARCHITECTURES, FILES, strict=True):
        with serve(file, "--name", name, *TINY_FLAGS) as alone:
            expected += [answer(alone, path, body) for path, body in requests if body["model"] == name]
    assert len({json.dumps(expected[start][1]) for start in range(0, len(requests), 10)}) == 9

    flags = [*NAME_FLAGS, *TINY_FLAGS, "--max-models", "2", "--idle-timeout", "1"]
    with serve(*FILES, *flags) as server, concurrent.futures.ThreadPoolExecutor(16) as pool:
        assert listed(server) == ARCHITECTURES
        start = footprint(server)

        def one(number):
            index = random.Random(number).randrange(len(requests))
            path, body = requests[index]
            if number % 10 == 0:
                leave_early(server, body["model"])
            elif number % 50 == 1:
                assert post(server, path, {**body, "model": "other"})[0] == 404
            assert answer(server, path, body) == expected[index]

        def is_back_at_start():
            now = footprint(server)
            return all(now[what] <= start[what] for what in ["threads", "files", "mapped"])

        megabytes = []
        for half in [range(count // 2), range(count // 2, count)]:
            list(pool.map(one, half))
            wait_until(is_back_at_start)
            assert total(server, "weftline_model_loaded") == total(server, "weftline_device_bytes") == 0
            assert total(server, "vllm:num_requests_waiting") == 0
            megabytes.append(footprint(server)["megabytes"])
        loads = total(server, "weftline_model_loads_total")

    loaded = 0
    for line in server.log:
        loaded += (": loaded " in line) - (": unloaded " in line)
        assert loaded <= 2
    print(f"{count} requests, {loads:.0f} loads; at the start {start}; MB after each half {megabytes}")
    assert loaded == 0
    assert loads > count / 100
    assert megabytes[1] - megabytes[0] < 10


def test_with_no_model_named_the_cache_is_served(tmp_path):
    def download(repo):
        folder = tmp_path / f"models--owner--{repo}"
        commit = "0" * 40
        (folder / "snapshots" / commit).mkdir(parents=True)
        (folder / "refs").mkdir()
        (folder / "refs/main").write_text(commit)
        shutil.copy(TINY, folder / "snapshots" / commit / "model-F32.gguf")

    download("first")
    environment = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    with serve(*TINY_FLAGS, environment=environment) as server:
        assert listed(server) == ["owner/first:F32"]
        download("second")
        for name, status in [
            ("owner/second", 200),
            ("owner/first:F32", 200),
            ("owner/third", 404),
            (TINY, 404),
        ]:
            body = {"model": str(name), "prompt": "Hi", "max_tokens": 1}
            assert post(server, "/v1/completions", body)[0] == status, name
        assert listed(server) == ["owner/first:F32", "owner/second:F32"]


def test_files_of_one_name_go_by_their_paths():
    with serve(*FILES[:2], *TINY_FLAGS) as server:
        assert listed(server) == [str(file) for file in FILES[:2]]


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        ([*FILES, "--name", "one"], "one --name for each MODEL"),
        ([TINY, TINY], "two models are called"),
        ([TINY, TINY.with_name("missing.gguf")], "missing.gguf"),
        ([TINY, "--cache-budget", "lots"], "--cache-budget"),
    ],
)
def test_a_wrong_command_is_refused_before_it_listens(arguments, fault):
    command = [os.environ["WEFTLINE_BINARY"], "serve", *arguments, "--port", "0", "--offline"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode != 0
    assert fault in result.stderr


@pytest.mark.parametrize(("budget", "is_cached"), [("0", False), ("64M", True)])
def test_the_prefix_cache_keeps_to_its_budget(budget, is_cached):
    with serve_tiny("--cache-budget", budget) as server:
        for _ in range(2):
            reply = server.client().completions.create(model="any", prompt="0123456789" * 20, max_tokens=1)
    assert (reply.usage.prompt_tokens_details.cached_tokens > 0) == is_cached


def logged(server, path, body):
    """The fields of the log line of one request."""

    def lines():
        return [line for line in server.log if "weftline_server::request:" in line]

    before = len(lines())
    post(server, path, body)
    wait_until(lambda: len(lines()) > before)
    return dict(re.findall(r'(\w+)=("(?:[^"\\]|\\.)*"|\S+)', lines()[before]))


@pytest.mark.parametrize("stream", [False, True])
def test_each_request_has_a_log_line_without_its_prompt(stream):
    body = {"messages": user("a secret " * 20), "max_tokens": 5, "ignore_eos": True}
    with serve_tiny() as server:
        first = logged(server, "/v1/chat/completions", body)
        fields = logged(server, "/v1/chat/completions?key=secret", {**body, "stream": stream})
        refused = logged(server, "/v1/chat/completions", {**body, "temperature": "secret"})
    assert fields["route"] == '"POST /v1/chat/completions"'
    assert (fields["model"], fields["status"], fields["generated_tokens"]) == ('"model.gguf"', "200", "5")
    assert int(fields["prompt_tokens"]) > int(fields["cached_tokens"]) > int(first["cached_tokens"])
    assert int(fields["first_token_ms"]) <= int(fields["total_ms"])
    assert float(fields["tokens_per_second"]) > 0
    assert "error" not in fields
    assert (refused["status"], refused["error"]) == ("400", '"invalid_value"')
    assert "secret" not in "".join(server.log)


def test_embeddings_decisions_and_cancelled_replies_log_their_tokens():
    decision = {"state": "Hi", "questions": {"kind": {"type": "noul", "instructions": "Is it kind?"}}}
    with serve_tiny() as server:
        for path, body in [
            ("/v1/embeddings", {"input": "Hi"}),
            ("/api/embed", {"input": "Hi"}),
            ("/api/embeddings", {"prompt": "Hi"}),
            ("/v1/systemone", decision),
        ]:
            assert int(logged(server, path, body)["prompt_tokens"]) > 0, path

        body = {"prompt": [5, 6, 7], "max_tokens": 2000, "ignore_eos": True, "stream": True}
        with contextlib.closing(server.connect()) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body), HEADERS)
            with connection.getresponse() as response:
                while not response.readline().startswith(b"data: "):
                    pass
        wait_until(lambda: "cancelled" in server.log[-1])
    assert " prompt_tokens=3 " in server.log[-1]
    assert re.search(r" generated_tokens=[1-9]", server.log[-1])


def test_a_client_cannot_forge_a_log_line():
    forgery = 'x" status=200\nFORGED\r\x1b[2K\u2028'
    with serve(*FILES, *NAME_FLAGS, *TINY_FLAGS, "--log-prompts") as server:
        refused = logged(server, "/v1/completions", {"model": forgery})
        answered = logged(server, "/v1/completions", {"model": "llama", "prompt": forgery, forgery: 1})
    assert refused["status"] == "404"
    assert "FORGED" in refused["model"]
    assert "FORGED" in answered["body"]
    assert any("ignored unknown fields" in line for line in server.log)
    for line in server.log:
        assert re.match(r"\d{4}-\d\d-\d\dT", line)
        assert line.removesuffix("\n").isprintable()


def test_a_log_that_nobody_reads_holds_up_no_request():
    with serve_tiny("--log-prompts", reads_log=False) as server:
        for _ in range(50):
            assert post(server, "/tokenize", {"prompt": "a " * 10_000})[0] == 200
