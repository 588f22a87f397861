"""The manual's Python examples, with the real models that they name."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from support import EMBEDDER, ROOT, slow
from test_decisions import LABELS, QUESTIONS, TEXTS, probabilities

import weftline

PAGES = ["README.md", "crates/python/README.md", *(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


@slow
@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in (ROOT / page).read_text("utf-8")])
def test_a_pages_examples_run_in_order(page, tmp_path):
    examples = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.M | re.S)
    assert examples
    shutil.copy(ROOT / "crates/weftline/tests/data/vision/wide.png", tmp_path / "photo.png")
    rows = [f'"{text}",{label}\n' for text, label in zip(TEXTS, LABELS["river"], strict=True)]
    (tmp_path / "examples.csv").write_text("text,positive\n" + "".join(rows))
    (tmp_path / "examples.py").write_text("\n".join(examples), "utf-8")
    printed = subprocess.run(
        [sys.executable, "examples.py"], cwd=tmp_path, stdout=subprocess.PIPE, check=True
    )
    assert printed.stdout.strip()


@slow
def test_ray_workers_answer_as_one_process_does(tmp_path):
    import pyarrow as pa
    from pyarrow import parquet

    with weftline.Model(EMBEDDER, backend="cpu") as model:
        fitted = model.fit(TEXTS, LABELS, QUESTIONS)
        wanted = probabilities(model.ask(TEXTS, QUESTIONS, heads=fitted.heads))
    fitted.save(tmp_path / "heads")
    (tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
    texts = [*TEXTS * 30, None]
    table = pa.table({"id": range(len(texts)), "text": texts})
    (tmp_path / "texts").mkdir()
    for name, part in [("a", table[:360]), ("b", table[360:])]:
        parquet.write_table(part, tmp_path / f"texts/{name}.parquet")

    # The cluster is this test's own, on loopback. Two of its CPUs are left for reading and writing.
    start = (
        "import ray, runpy, sys; del sys.argv[0];"
        "ray.init('local', num_cpus=4, num_gpus=0, include_dashboard=False, object_store_memory=200 << 20);"
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    environment = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    # Without this file Ray probes cloud metadata services, even with its usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0")
    environment.update(HOME=str(tmp_path), USERPROFILE=str(tmp_path))
    paths = [tmp_path / name for name in ["questions.json", "texts", "answers"]]
    example = [ROOT / "crates/python/examples/ray_data.py", EMBEDDER, *paths]
    flags = ["--heads", tmp_path / "heads", "--workers", "2"]
    subprocess.run([sys.executable, "-c", start, *example, *flags], env=environment, check=True, timeout=600)

    *rows, blank = parquet.read_table(tmp_path / "answers").sort_by("id").to_pylist()
    assert [row["river_answer"] for row in rows] == pytest.approx(wanted * 30, abs=1e-4)
    assert blank["river_answer"] is None
    assert "empty" in blank["error"]
