"""Many clients at once, and replicas behind a router."""

import concurrent.futures
import contextlib
import json
import pathlib
import random
import socket
import subprocess
import sys
import time

from harness import KEY, Server, serve_tiny, slow, user, wait_until

KINDS = 40


def request(kind):
    """Requests of one kind have one right reply. Kinds share prefixes, so that the cache is in play."""
    text = "0123456789" * (kind % 8) + f" {kind}"
    body = {"model": "any", "messages": user(text), "seed": kind, "temperature": 1.5, "max_tokens": 24}
    return {**body, "regex": "[a-z]{5,20}"} if kind % 5 == 0 else {**body, "logit_bias": {"1": -100}}


def ask(server, body, leave_after=None):
    """The reply's text, or None where the client leaves after that many lines."""
    with contextlib.closing(server.connect()) as connection:
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        if leave_after == 0:
            time.sleep(random.random() / 20)
            return None
        with connection.getresponse() as response:
            assert response.status == 200, response.read()
            if not body.get("stream"):
                return json.load(response)["choices"][0]["message"]["content"]
            if leave_after:
                for _ in range(leave_after):
                    response.readline()
                return None
            events = [line.removeprefix(b"data: ") for line in response if line.startswith(b"data: ")]
    assert events.pop().strip() == b"[DONE]"
    return "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events)


def is_idle(server):
    gauges = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
    return all(server.metric(f"vllm:{gauge}") == 0 for gauge in gauges)


def footprint(server):
    """Open files, and resident megabytes."""
    folder = pathlib.Path(f"/proc/{server.process.pid}")
    resident = (folder / "status").read_text().split("VmRSS:")[1].split()[0]
    return len(list((folder / "fd").iterdir())), int(resident) / 1000


@slow
def test_64_clients_of_which_a_third_leave():
    with serve_tiny() as server, concurrent.futures.ThreadPoolExecutor(64) as pool:
        expected = [ask(server, request(kind)) for kind in range(KINDS)]
        assert len(set(expected)) == KINDS

        def one(number):
            kind = number * 7 % KINDS
            body = {**request(kind), "stream": number // KINDS % 2 == 0}
            if number % 3 == 0:
                ask(server, {**body, "max_tokens": 1500}, random.randrange(8) if body["stream"] else 0)
            else:
                assert ask(server, body) == expected[kind]

        footprints = [footprint(server)]
        for half in [range(1000), range(1000, 2000)]:
            list(pool.map(one, half))
            wait_until(lambda: is_idle(server) and footprint(server)[0] <= footprints[0][0])
            footprints.append(footprint(server))
        tokens = server.metric("vllm:generation_tokens_total")
    print(f"open files and MB after 0, 1000 and 2000 requests: {footprints}; {tokens:.0f} tokens")
    assert footprints[2][1] - footprints[1][1] < 10
    assert tokens < 2000 * 100, "the replies of clients that left were not cancelled"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def route(replicas):
    port = free_port()
    command = [pathlib.Path(sys.executable).with_name("vllm-router"), "--policy", "round_robin"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--api-key", KEY]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    command += ["--worker-urls", *(f"http://127.0.0.1:{replica.port}" for replica in replicas)]

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(is_listening)
            yield Server(process, port)
        finally:
            process.kill()


@slow
def test_two_replicas_keep_serving_when_one_is_killed():
    with serve_tiny() as first, serve_tiny() as second, route([first, second]) as router:
        bodies = [{**request(kind), "stream": kind % 4 < 2} for kind in range(KINDS)]
        routed = [ask(router, body) for body in bodies]
        assert min(replica.metric("vllm:generation_tokens_total") for replica in [first, second]) > 0
        assert routed == [ask(second, body) for body in bodies]
        first.process.kill()
        assert [ask(router, body) for body in bodies] == routed
