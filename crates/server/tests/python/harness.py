"""Starts `weftline serve` on loopback. `cargo xtask test` sets the environment."""

import contextlib
import dataclasses
import http.client
import os
import pathlib
import subprocess
import time

import openai
import pytest

HERE = pathlib.Path(__file__).parent
TINY = HERE / "../../../engine/tests/data/tiny-models/llama/model.gguf"
SMOLLM2 = os.environ.get("WEFTLINE_TEST_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")
KEY = "test-key"

slow = pytest.mark.skipif(os.environ.get("WEFTLINE_TEST_FULL") != "1", reason="needs --full")


@dataclasses.dataclass
class Server:
    process: subprocess.Popen
    port: int

    def client(self, key=KEY):
        return openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            api_key=key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def metric(self, name):
        with contextlib.closing(self.connect()) as connection:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(name))


@contextlib.contextmanager
def serve(model, *flags):
    command = [os.environ["WEFTLINE_BINARY"], "serve", model, "--port", "0", *flags]
    environment = {**os.environ, "WEFTLINE_API_KEY": KEY}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            said = ""
            for line in process.stderr:
                said += line
                if line.startswith("listening on"):
                    break
            assert "listening on http://127.0.0.1:" in said, said
            yield Server(process, int(said.rsplit(":", 1)[1]))
        finally:
            process.kill()


def serve_tiny(*flags):
    """Random weights on the backend whose replies do not depend on the batch."""
    template = HERE / "template.jinja"
    return serve(TINY, "--backend", "reference", "-c", "2048", "--chat-template-file", template, *flags)


def user(text):
    return [{"role": "user", "content": text}]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
