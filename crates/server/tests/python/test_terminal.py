"""`weftline run` as a chat, on a terminal."""

import os

import pexpect
import pytest
from harness import SMOLLM2

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")

TIMING = r"prompt: (\d+) tokens \((\d+) cached\).*?> "


def start(*flags):
    arguments = ["run", SMOLLM2, "--backend", "cpu", "--temp", "0", *flags]
    environment = {**os.environ, "TERM": "xterm"}
    binary = os.environ["WEFTLINE_BINARY"]
    chat = pexpect.spawn(binary, arguments, env=environment, encoding="utf-8", timeout=300)
    chat.expect("Ctrl-D leaves.*?> ")
    return chat


def say(chat, line):
    """What was printed, and how many tokens the prompt had and found cached."""
    chat.sendline(line)
    chat.expect(TIMING)
    return chat.before, *map(int, chat.match.groups())


def test_a_chat_keeps_its_turns_until_they_are_cleared():
    with start("-n", "20") as chat:
        text, first, _ = say(chat, "What is the capital of France?")
        assert "Paris" in text
        text, _, cached = say(chat, "And of Italy?")
        assert "Rome" in text and cached > first
        chat.sendline("/clear")
        chat.expect("forgotten.*?> ")
        assert say(chat, "What is the capital of France?")[1] == first
        chat.sendeof()
        chat.expect(pexpect.EOF)
    assert chat.exitstatus == 0


def test_ctrl_c_stops_a_reply_that_would_not_end_and_the_chat_goes_on():
    with start("--endless", "--ignore-eos") as chat:
        for country, capital in [("France", "Paris"), ("Italy", "Rome")]:
            chat.sendline(f"What is the capital of {country}?")
            chat.expect(capital)
            chat.sendintr()
            chat.expect(TIMING)
