"""A model that writes given replies, for tests of clients that leave it to the model to call a tool.

The server runs this model like any other. Its one layer does nothing, so each token alone decides the next.
A reply is a chain of tokens of its own, and the chat template ends the prompt with the first of one chain.
"""

import contextlib
import json
import pathlib
import struct
import tempfile
from collections.abc import Iterator

import numpy as np
from harness import HERE, Server, serve

MODEL = "scripted"
UNSCRIPTED = "No cue of the script is in the last message."

TOKENIZER = HERE / "../../../engine/tests/data/tiny-models/llama/hf/tokenizer.json"
BOS, EOS = "<s>", "<|endoftext|>"
EOS_ID = 1
TOKEN_CHARACTERS = 6
CONTEXT = 32768

# The template prints little of each message and tool, because an agent's instructions are long.
TEMPLATE = """\
{%- for tool in tools or [] %}{{ tool.function.name }} {% endfor %}
{%- for message in messages %}
{{ message.role }}:
{%- if message.reasoning_content %}<think>{{ message.reasoning_content[:80] }}</think>{% endif %}
{{- (message.content or '')[:200] }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}
{%- endfor %}
{%- set last = messages[-1].content or '' %}
{%- if add_generation_prompt %}
assistant:"""


def call(name: str, /, **arguments: object) -> str:
    """The text with which the model calls a tool."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def think(reasoning: str) -> str:
    """The text with which the model reasons, before its answer or its calls."""
    return f"<think>{reasoning}</think>"


@contextlib.contextmanager
def serve_scripted(script: dict[str, str], *flags: str) -> Iterator[Server]:
    """Serves a model that writes the reply of the first cue in `script` that the last message contains."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = pathlib.Path(temporary) / MODEL
        write_model(folder, script)
        with serve(folder, "--backend", "cpu", "-c", str(CONTEXT), *flags) as server:
            yield server


def write_model(folder: pathlib.Path, script: dict[str, str]) -> None:
    """Writes the model as a safetensors checkpoint."""
    tokens = [BOS, EOS, *byte_alphabet()]
    special_tokens = [BOS, EOS]
    successors: dict[int, int] = {}
    template = TEMPLATE
    for index, (cue, reply) in enumerate([*script.items(), ("", UNSCRIPTED)]):
        start = f"<|reply{index}|>"
        template += (
            f"{{% {'elif' if index else 'if'} {json.dumps(cue, ensure_ascii=False)} in last %}}{start}"
        )
        special_tokens.append(start)
        tokens.append(start)
        for token in split(reply, set(tokens)):
            successors[len(tokens) - 1] = len(tokens)
            tokens.append(token)
    template += "{% endif %}{% endif %}"

    tokenizer = json.loads(TOKENIZER.read_text(encoding="utf-8"))
    tokenizer["model"].update(vocab={token: index for index, token in enumerate(tokens)}, merges=[])
    tokenizer["added_tokens"] = [
        {"id": tokens.index(token), "content": token, "special": True} for token in special_tokens
    ]
    width = len(tokens) + -len(tokens) % 32
    files = {
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"bos_token": BOS, "eos_token": EOS, "chat_template": template},
        "config.json": config(len(tokens), width),
    }
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    write_safetensors(folder / "model.safetensors", weights(len(tokens), width, successors))


def byte_alphabet() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary."""
    invisible = [*range(33), *range(127, 161), 173]
    return [chr(256 + invisible.index(byte) if byte in invisible else byte) for byte in range(256)]


def split(reply: str, taken: set[str]) -> list[str]:
    """Splits a reply into short tokens that differ from each other and from those in `taken`."""
    alphabet = byte_alphabet()
    tokens: list[str] = []
    token = ""
    for byte in reversed(reply.encode()):
        token = alphabet[byte] + token
        if len(token) >= TOKEN_CHARACTERS and token not in taken and token not in tokens:
            tokens.insert(0, token)
            token = ""
    if token:
        while token in taken or token in tokens:
            token += tokens.pop(0)
        tokens.insert(0, token)
    return tokens


def config(vocabulary: int, width: int) -> dict[str, object]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": EOS_ID,
    }


def weights(vocabulary: int, width: int, successors: dict[int, int]) -> dict[str, np.ndarray]:
    """One-hot embeddings, and an output matrix that maps each token to its successor, or else to EOS."""
    output = np.zeros((vocabulary, width))
    for token in range(vocabulary):
        output[successors.get(token, EOS_ID), token] = 4
    layer = "model.layers.0"
    tensors = {
        "model.embed_tokens.weight": np.eye(vocabulary, width),
        "lm_head.weight": output,
        "model.norm.weight": np.ones(width),
        f"{layer}.input_layernorm.weight": np.ones(width),
        f"{layer}.post_attention_layernorm.weight": np.ones(width),
    }
    for name in ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]:
        tensors[f"{layer}.{name}.weight"] = np.zeros((32, width))
    for name in ["self_attn.o_proj", "mlp.down_proj"]:
        tensors[f"{layer}.{name}.weight"] = np.zeros((width, 32))
    return tensors


def write_safetensors(path: pathlib.Path, tensors: dict[str, np.ndarray]) -> None:
    header = {}
    data = b""
    for name, tensor in tensors.items():
        start = len(data)
        data += tensor.astype("<f4").tobytes()
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


# The script that the tests of agent frameworks share: a tool round trip, and a structured answer.
WEATHER_SCRIPT = {
    "the weather": think("I need the tool.") + "One moment." + call("weather", city="Paris"),
    "sunny in Paris": "Take a hat.",
    "Plan a trip": '{"city":"Rome","days":3}',
}
