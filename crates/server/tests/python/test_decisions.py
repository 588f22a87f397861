"""The System One client and OpenAI's against a live server, and a head's arithmetic against NumPy."""

import contextlib
import json
import os
import struct
import subprocess

import httpx2
import numpy as np
import pytest
import typesafe_sdk
from harness import HERE, KEY, TINY, serve_tiny
from typesafe_sdk._core.compression import COMPRESSORS

STATE = "The parcel arrived crushed."
QUESTIONS = {
    "damaged": {"type": "noul", "instructions": "Damaged?", "criteria": {"true": "broken"}},
    "team": {"type": "choice", "criteria": {"returns": "Broken goods", "sales": None, "law": None}},
    "anger": {"type": "score", "instructions": "Upset?", "criteria": ["calm", "cross", "wild"]},
}
ROWS, TEMPERATURE, OFFSET = 5, 1.7, -0.3


def weftline(command, *flags, stdin=""):
    line = [os.environ["WEFTLINE_BINARY"], command, TINY, "--backend", "reference", "-c", "2048", *flags]
    return json.loads(subprocess.run(line, input=stdin, capture_output=True, text=True, check=True).stdout)


def hidden(ids, positions):
    flags = ["--ids", ",".join(map(str, ids)), "--at", ",".join(map(str, positions))]
    return np.array(weftline("readout", *flags)["hidden"])


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    width, random = hidden([5], [0]).shape[1], np.random.default_rng(1)
    parts = [random.normal(0, 0.1, shape).astype("<f2") for shape in [(ROWS, width), ROWS] * 2]
    header = {"headDim": ROWS, "hiddenSize": width, "temperature": TEMPERATURE, "score_offset": OFFSET}
    header = json.dumps(header).encode()
    path = tmp_path_factory.mktemp("heads") / "mine.bin"
    path.write_bytes(struct.pack("<I", len(header)) + header + b"".join(part.tobytes() for part in parts))
    return path, [part.astype(float) for part in parts]


@pytest.fixture(scope="module")
def server(head):
    with serve_tiny("--heads", head[0], "--body-limit", "20000", "--name", "tiny") as server:
        yield server


@pytest.fixture
def client(server):
    base_url = f"http://127.0.0.1:{server.port}"
    with typesafe_sdk.TypeSafeClient(
        base_url=base_url, api_key=KEY, timeout=120, http_client=httpx2.Client(trust_env=False)
    ) as client:
        yield client


def post(server, body, headers):
    with contextlib.closing(server.connect()) as connection:
        connection.request("POST", "/v1/systemone", body, {"Authorization": f"Bearer {KEY}", **headers})
        response = connection.getresponse()
        return response.status, json.load(response)["error"]


def test_the_client_reads_every_type_of_answer(client):
    response = client.system_one(state=STATE, questions=QUESTIONS)
    request = json.dumps({"state": STATE, "questions": QUESTIONS})
    expected = weftline("ask", "--chat-template-file", HERE / "template.jinja", stdin=request)["answers"]
    assert (response.model, list(response.answers)) == ("tiny", list(QUESTIONS))
    assert response.answers["damaged"].noul == pytest.approx(expected["damaged"]["noul"])
    assert response.answers["team"].probabilities == pytest.approx(expected["team"]["probabilities"])
    assert response.answers["anger"].legend == {0: "calm", 1: "cross", 2: "wild"}
    assert response.usage.output_tokens == 0
    assert [model.name for model in client.models.list().models] == ["tiny"]


def test_compressed_bodies_are_read_within_the_limit(client, server):
    assert "zstd" in COMPRESSORS
    response = client.system_one(state=" " * 5000 + STATE, questions=QUESTIONS)
    assert response.raw_http_response.request.headers["content-encoding"] == "zstd"
    assert response.answers == client.system_one(state=STATE, questions=QUESTIONS).answers
    with pytest.raises(typesafe_sdk.TypeSafeError, match="unpacks to over 20000"):
        client.system_one(state=" " * 30000, questions=QUESTIONS)
    assert post(server, b"not zstd", {"Content-Encoding": "zstd"})[0] == 400
    assert post(server, b"{}", {"Content-Encoding": "br"})[0] == 415


def test_refusals_name_their_field(client, server, head):
    for question, cause in [
        ({"type": "box"}, 'questions.q.type` is "box"'),
        ({"type": "noul", "instructions": "Is it?", "head": str(head[0])}, "questions.q.head"),
    ]:
        with pytest.raises(typesafe_sdk.TypeSafeError, match=cause):
            client.system_one(state=STATE, questions={"q": question})
    status, error = post(server, json.dumps({"state": "7" * 3000, "questions": QUESTIONS}), {})
    assert (status, error["code"], error["param"]) == (400, "context_length_exceeded", "state")
    status, error = post(server, b"--x--", {"Content-Type": "multipart/form-data; boundary=x"})
    assert (status, error["param"]) == (400, "assets")


def test_a_heads_arithmetic_matches_numpy(client, head):
    path, (wq, bq, wk, bk) = head
    questions = {id: {**question, "head": "mine"} for id, question in QUESTIONS.items()}
    flags = ["--show-prompts", "--heads", path, "--chat-template-file", HERE / "template.jinja"]
    prompts = weftline("ask", *flags, stdin=json.dumps({"state": STATE, "questions": questions}))
    raws = {}
    for id, prompt in prompts.items():
        a, *b = hidden(prompt["ids"], [prompt["decide"], *(prompt["options"] or [len(prompt["ids"]) - 1])])
        raws[id] = (np.array(b) @ wk.T + bk) @ (wq @ a + bq) / TEMPERATURE + OFFSET

    answers = client.system_one(state=STATE, questions=questions).raw_http_response.json()["answers"]
    softmax = np.exp(raws["team"]) / np.exp(raws["team"]).sum()
    assert list(answers["team"]["probabilities"].values()) == pytest.approx(softmax, abs=1e-6)
    assert answers["damaged"]["noul"] == pytest.approx(1 / (1 + np.exp(-raws["damaged"][0])), abs=1e-6)
    assert answers["anger"]["raw"] == pytest.approx(raws["anger"][0], abs=1e-6)
    assert answers["anger"]["level"] == round(2 / (1 + np.exp(-raws["anger"][0])) + 1)


def test_openais_client_gets_embeddings(server):
    create = server.client().embeddings.create
    packed = create(model="tiny", input=[[5, 9, 2], [7]])
    plain = create(model="tiny", input=[5, 9, 2], encoding_format="float")
    last = hidden([5, 9, 2], [2])[0]
    assert packed.data[0].embedding == pytest.approx(last / np.linalg.norm(last), abs=1e-6)
    assert plain.data[0].embedding == pytest.approx(packed.data[0].embedding)
    assert ([item.index for item in packed.data], packed.usage.prompt_tokens) == ([0, 1], 4)
    assert len(create(model="tiny", input="A lamp", dimensions=8).data[0].embedding) == 8
