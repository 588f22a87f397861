"""Times the seconds from an image to the first token, on Weftline and on llama.cpp, which take turns."""

import argparse
import json
import re
import statistics
import subprocess
import time

QUESTION = "What is in this image?"


def commands(args: argparse.Namespace) -> dict[str, list[str]]:
    """Each engine's command for a greedy reply of one token."""
    shared = ["--mmproj", args.mmproj, "--image", args.image, "-n", "1", "--threads", str(args.threads)]
    backend = "gpu" if args.gpu else "cpu"
    weftline = [args.weftline, "run", args.model, QUESTION, "--temp", "0", "--backend", backend]
    llama = [args.llama_mtmd_cli, "-m", args.model, "-p", QUESTION, "--temp", "0", "--no-warmup"]
    llama += ["-ngl", "99"] if args.gpu else ["-ngl", "0", "--no-mmproj-offload"]
    return {"Weftline": weftline + shared, "llama.cpp": llama + shared}


def run(command: list[str]) -> subprocess.CompletedProcess[str]:
    result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, errors="replace")
    if result.returncode != 0:
        raise SystemExit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result


def seconds_to_first_token(command: list[str]) -> float:
    """The time from the start of `command` until it prints the first character of its reply."""
    began = time.perf_counter()
    silent = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=silent, stdout=subprocess.PIPE, stderr=silent) as process:
        while (byte := process.stdout.read(1)).isspace():
            pass
        seconds = time.perf_counter() - began
        process.communicate()
    if not byte or process.returncode != 0:
        raise SystemExit(f"{command[0]} gave no reply")
    return seconds


def count_prompt_tokens(engines: dict[str, list[str]]) -> dict[str, int]:
    """Warms each engine up. The counts show whether both cut the image into the same number of tiles."""
    reply = json.loads(run([*engines["Weftline"], "--json"]).stdout)
    log = run([*engines["llama.cpp"], "--verbose"]).stderr
    evaluated = re.search(r"prompt eval time =.*?/ *(\d+) tokens", log)
    if evaluated is None:
        raise SystemExit(f"llama.cpp did not count its prompt's tokens:\n{log[-2000:]}")
    return {"Weftline": len(reply["prompt_ids"]), "llama.cpp": int(evaluated[1])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("mmproj", help="the model's vision tower")
    parser.add_argument("image")
    parser.add_argument("--weftline", default="weftline", help="the weftline command")
    parser.add_argument("--llama-mtmd-cli", default="llama-mtmd-cli", help="llama.cpp's command")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="the timed rounds, after one to warm up")
    args = parser.parse_args()

    engines = commands(args)
    tokens = count_prompt_tokens(engines)
    times: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(args.rounds):
        for name, command in engines.items():
            times[name].append(seconds_to_first_token(command))

    print("| Engine | Prompt tokens | Seconds to the first token | Range |\n|---|--:|--:|--:|")
    for name, timed in times.items():
        spread = f"{min(timed):.2f} to {max(timed):.2f}"
        print(f"| {name} | {tokens[name]} | {statistics.median(timed):.2f} | {spread} |")


if __name__ == "__main__":
    main()
