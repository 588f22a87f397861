"""Heads for SmolLM2, fitted on texts rated by the annotators of Hutto and Gilbert's VADER (ICWSM 2014)."""

import csv
import json
import os
import subprocess
import sys
import tarfile

from harness import SMOLLM2, slow

PACKAGE = "vaderSentiment-3.3.2"
SOURCES = {
    "movie": ("movieReviewSnippets", "a film review"),
    "product": ("amazonReviewSnippets", "a product review"),
    "editorial": ("nytEditorialSnippets", "a newspaper editorial"),
    "tweet": ("tweets", "a social media post"),
}
QUESTIONS = {
    "positive": {"type": "noul", "instructions": "Is the sentiment of this text positive?"},
    "source": {
        "type": "choice",
        "instructions": "Where is this text from?",
        "criteria": {source: description for source, (_, description) in SOURCES.items()},
    },
}


def examples(folder):
    """From each source, 50 positive and 50 negative texts, evenly spaced among those rated 1 from neutral."""
    pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--no-binary", "vaderSentiment"]
    subprocess.run([*pip, "-d", folder, PACKAGE.replace("-", "==")], check=True)
    with tarfile.open(folder / f"{PACKAGE}.tar.gz") as package:
        inner = package.extractfile(f"{PACKAGE}/additional_resources/hutto_ICWSM_2014.tar.gz")
        with tarfile.open(fileobj=inner) as ratings:
            for source, (name, _) in SOURCES.items():
                lines = ratings.extractfile(f"hutto_ICWSM_2014/{name}_GroundTruth.txt").read().splitlines()
                rows = [line.decode().split("\t", 2) for line in lines]
                for label, sign in [("yes", 1), ("no", -1)]:
                    texts = [text for _, rating, text in rows if sign * float(rating) >= 1]
                    yield from ((text, label, source) for text in texts[:: len(texts) // 50][:50])


@slow
def test_a_fitted_head_beats_the_logits_by_ten_points(tmp_path):
    (tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
    with open(tmp_path / "examples.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "positive", "source"), *examples(tmp_path)])
    flags = ["--questions", "questions.json", "examples.csv", "--output", "heads", "--backend", "cpu"]
    fit = [os.environ["WEFTLINE_BINARY"], "fit", SMOLLM2, *flags, "--json"]
    reports = json.loads(subprocess.run(fit, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout)
    print(reports)
    for report in map(reports.get, QUESTIONS):
        assert report["held_out"] == 100
        assert report["head"]["accuracy"] >= report["logits"]["accuracy"] + 0.1
