"""Starts `weftline serve` on loopback. `cargo xtask test` sets the environment."""

import contextlib
import dataclasses
import http.client
import os
import pathlib
import subprocess
import threading
import time

import openai
import pytest

HERE = pathlib.Path(__file__).parent
TINY = HERE / "../../../engine/tests/data/tiny-models/llama/model.gguf"
TINY_FLAGS = ["--backend", "reference", "-c", "2048", "--chat-template-file", HERE / "template.jinja"]
SMOLLM2 = os.environ.get("WEFTLINE_TEST_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")
KEY = "test-key"

IS_FULL = os.environ.get("WEFTLINE_TEST_FULL") == "1"
slow = pytest.mark.skipif(not IS_FULL, reason="needs --full")


@dataclasses.dataclass
class Server:
    process: subprocess.Popen
    port: int
    log: list[str] = dataclasses.field(default_factory=list)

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
def serve(*arguments, environment=None, reads_log=True):
    """`arguments` are the models and the flags. The server's `log` gathers its lines once it listens."""
    command = [os.environ["WEFTLINE_BINARY"], "serve", *arguments, "--port", "0"]
    environment = {**os.environ, "WEFTLINE_API_KEY": KEY, "WEFTLINE_LOG": "", **(environment or {})}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        log = []
        reader = threading.Thread(target=lambda: log.extend(process.stderr))
        try:
            said = ""
            for line in process.stderr:
                said += line
                if line.startswith("listening on"):
                    break
            assert "listening on http://127.0.0.1:" in said, said
            if reads_log:
                reader.start()
            yield Server(process, int(said.rsplit(":", 1)[1]), log)
        finally:
            process.kill()
            if reader.is_alive():
                reader.join()


def serve_tiny(*flags, **options):
    """Random weights on the backend whose replies do not depend on the batch."""
    return serve(TINY, *TINY_FLAGS, *flags, **options)


def user(text):
    return [{"role": "user", "content": text}]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
