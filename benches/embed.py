"""Times all-MiniLM-L6-v2 in texts a second, on Weftline and on other engines, which take turns."""

import argparse
import base64
import contextlib
import json
import pathlib
import random
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
MANUAL = pathlib.Path(__file__).resolve().parents[1] / "docs"
# The texts in one HTTP request, and the requests that are open at once.
REQUEST_TEXTS = 256
OPEN_REQUESTS = 4
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))

Embed = Callable[[list[str]], np.ndarray]


def mixed_texts(count: int) -> list[str]:
    """Runs of 4 to 128 of the manual's words. Their lengths are uniform on a logarithmic scale."""
    pages = " ".join(path.read_text(encoding="utf-8") for path in sorted(MANUAL.glob("*.md")))
    words = [word for word in pages.split() if word.rstrip(",.").isalpha()]
    rng = random.Random(0)
    starts = [rng.randrange(len(words) - 128) for _ in range(count)]
    return [" ".join(words[start : start + round(2 ** rng.uniform(2, 7))]) for start in starts]


def start_server(stack: contextlib.ExitStack, command: list) -> Embed:
    """Starts a server that has `/health` and `/v1/embeddings`. It ends with `stack`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [str(word) for word in [*command, "--port", port]]
    log = stack.enter_context(tempfile.TemporaryFile("w+"))
    process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
    stack.callback(process.kill)
    while True:
        if process.poll() is not None:
            log.seek(0)
            raise SystemExit(f"{command[0]} ended:\n{log.read()[-2000:]}")
        with contextlib.suppress(OSError), LOOPBACK.open(f"{url}/health"):
            break
        time.sleep(0.1)

    def post(texts: list[str]) -> list[np.ndarray]:
        body = json.dumps({"input": texts, "encoding_format": "base64"}).encode()
        request = urllib.request.Request(f"{url}/v1/embeddings", body, {"Content-Type": "application/json"})
        with LOOPBACK.open(request) as response:
            data = json.load(response)["data"]
        return [np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in data]

    def embed(texts: list[str]) -> np.ndarray:
        requests = [texts[start : start + REQUEST_TEXTS] for start in range(0, len(texts), REQUEST_TEXTS)]
        with ThreadPoolExecutor(OPEN_REQUESTS) as pool:
            return np.concatenate(list(pool.map(post, requests)))

    return embed


def onnx_runtime(threads: int) -> Embed:
    """Texts are sorted by length and run 32 at a time, as sentence-transformers does."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(ONNX_MODEL, "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.enable_padding()

    def embed(texts: list[str]) -> np.ndarray:
        order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        vectors = np.empty((len(texts), 384), np.float32)
        for start in range(0, len(order), 32):
            batch = order[start : start + 32]
            encodings = tokenizer.encode_batch([texts[index] for index in batch])
            ids = np.array([encoding.ids for encoding in encodings])
            mask = np.array([encoding.attention_mask for encoding in encodings])
            [hidden] = session.run(
                None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            )
            vectors[batch] = np.einsum("btd,bt->bd", hidden, mask.astype(np.float32))
        return vectors

    return embed


def sentence_transformers(name: str, threads: int, on_gpu: bool) -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(name, device="cuda" if on_gpu else "cpu")
    if on_gpu:
        model.half()
    return lambda texts: model.encode(texts, batch_size=256 if on_gpu else 32)


def start_engines(stack: contextlib.ExitStack, args: argparse.Namespace) -> dict[str, Embed]:
    gguf = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory())) / "f16.gguf"
    subprocess.run([args.weftline, "convert", args.model, gguf], check=True)
    device = (
        ["--backend", "gpu", "--precision", "fast"]
        if args.gpu
        else ["--backend", "cpu", "--threads", args.threads]
    )
    engines = {"Weftline f16": start_server(stack, [args.weftline, "serve", gguf, *device])}
    if not args.gpu:
        engines["Weftline f32"] = start_server(stack, [args.weftline, "serve", args.model, *device])
        engines["ONNX Runtime f32"] = onnx_runtime(args.threads)
    if args.llama_server:
        step = 4096 if args.gpu else 512
        sizes = ["-np", 32, "-c", 32 * 512, "-b", step, "-ub", step, "-ngl", 99 if args.gpu else 0]
        command = [args.llama_server, "-m", gguf, "--embeddings", "-t", args.threads, *sizes]
        engines["llama.cpp f16"] = start_server(stack, command)
    engines[f"sentence-transformers {'f16' if args.gpu else 'f32'}"] = sentence_transformers(
        args.model, args.threads, args.gpu
    )
    return engines


def unit(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float64)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weftline", default="weftline", help="the weftline command")
    parser.add_argument("--model", default=MODEL, help="a folder with the model, on a host with no network")
    parser.add_argument("--llama-server", help="llama.cpp's server, which is left out if not given")
    parser.add_argument("--gpu", action="store_true", help="run on the GPU, in f16")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--texts", type=int, help="512 by default, or 8,192 on the GPU")
    parser.add_argument("--rounds", type=int, default=5, help="the timed rounds, after one to warm up")
    args = parser.parse_args()
    texts = mixed_texts(args.texts or (8192 if args.gpu else 512))

    with contextlib.ExitStack() as stack:
        engines = start_engines(stack, args)
        vectors = {name: unit(embed(texts)) for name, embed in engines.items()}
        speeds = {name: [] for name in engines}
        for _ in range(args.rounds):
            for name, embed in engines.items():
                began = time.perf_counter()
                embed(texts)
                speeds[name].append(len(texts) / (time.perf_counter() - began))

    print("| Engine | Texts a second | Range | Lowest cosine with Weftline f16 |\n|---|--:|--:|--:|")
    for name, found in speeds.items():
        cosine = (vectors[name] * vectors["Weftline f16"]).sum(axis=1).min()
        spread = f"{min(found):.0f} to {max(found):.0f}"
        print(f"| {name} | {statistics.median(found):.0f} | {spread} | {cosine:.5f} |")


if __name__ == "__main__":
    main()
