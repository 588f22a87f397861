"""Clients from npm, which `cargo xtask test` installs in `../node`. All of them use the Responses API."""

import json
import os
import pathlib
import shutil
import subprocess

from harness import HERE, KEY, Server, slow
from scripted import MODEL, WEATHER_SCRIPT, call, serve_scripted

NODE_PROJECT = (HERE / "../node").resolve()

# The command's output differs from its text, so the answer shows that the agent ran the command.
TASK = "Please multiply."
COMMAND = "node -p 1234*5678"
PRODUCT = "7006652"
ANSWER = "That is about seven million."

CODEX_CONFIG = """\
model = "{model}"
model_provider = "weftline"
model_providers.weftline = {{ name = "Weftline", base_url = "{base_url}", env_key = "OPENAI_API_KEY" }}

check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.api_key_model_discovery = false
features.apps = false
features.daemon_auto_start = false
features.daemon_updates = false
features.model_catalog_lookup = false
features.plugins = false
"""


def base_url(server: Server) -> str:
    return f"http://127.0.0.1:{server.port}/v1"


def run(command: list[str], home: pathlib.Path, variables: dict[str, str]) -> str:
    """Runs a client in `home`, with none of the user's settings, and returns what it prints."""
    environment = {name: os.environ[name] for name in ["PATH", "SYSTEMROOT"] if name in os.environ}
    environment |= {"HOME": str(home), "USERPROFILE": str(home), "OPENAI_API_KEY": KEY, **variables}
    result = subprocess.run(
        command,
        cwd=home,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def coding_agent(name: str) -> str:
    program = shutil.which(name, path=NODE_PROJECT / "full/node_modules/.bin")
    assert program, f"{name} is not installed; run `cargo xtask test --full`"
    return program


def test_vercels_ai_sdk(tmp_path: pathlib.Path) -> None:
    with serve_scripted(WEATHER_SCRIPT) as server:
        command = ["node", "--test-reporter=tap", str(NODE_PROJECT / "ai_sdk.js")]
        report = run(command, tmp_path, {"OPENAI_BASE_URL": base_url(server)})
    assert "# pass 5" in report


@slow
def test_codex(tmp_path: pathlib.Path) -> None:
    with serve_scripted({PRODUCT: ANSWER, TASK: call("exec_command", cmd=COMMAND, login=False)}) as server:
        (tmp_path / ".codex").mkdir()
        (tmp_path / ".codex/config.toml").write_text(
            CODEX_CONFIG.format(model=MODEL, base_url=base_url(server))
        )
        printed = run([coding_agent("codex"), "exec", "--skip-git-repo-check", TASK], tmp_path, {})
    assert printed.strip() == ANSWER


@slow
def test_opencode(tmp_path: pathlib.Path) -> None:
    script = {PRODUCT: ANSWER, TASK: call("bash", command=COMMAND, description="Multiplies")}
    with serve_scripted(script) as server:
        provider = {"npm": "@ai-sdk/openai", "options": {"baseURL": base_url(server), "apiKey": KEY}}
        config = {
            "provider": {"weftline": {**provider, "models": {MODEL: {}}}},
            "enabled_providers": ["weftline"],
            "share": "disabled",
        }
        variables = {"OPENCODE_CONFIG_CONTENT": json.dumps(config), "npm_config_offline": "true"}
        for feature in ["AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "MODELS_FETCH"]:
            variables[f"OPENCODE_DISABLE_{feature}"] = "1"
        printed = run(
            [coding_agent("opencode"), "run", "--model", f"weftline/{MODEL}", TASK], tmp_path, variables
        )
    assert printed.strip() == ANSWER
