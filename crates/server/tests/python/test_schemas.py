"""A real model, sampled hot, under varied schemas."""

import concurrent.futures
import json

import jsonschema
from harness import SMOLLM2, serve, slow, user


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


TEXT = {"type": "string", "maxLength": 24}
NODE = record(n={"type": "integer"}, next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]})
SCHEMAS = [
    {"enum": ["up", "down", 3, None]},
    {"type": "object"},
    record(city={"type": "string"}, people={"type": "integer", "minimum": 1}),
    record(day={"type": "string", "format": "date"}, code={"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"}),
    record(share={"type": "number", "exclusiveMinimum": 0, "maximum": 1}, sure={"type": "boolean"}),
    {"type": "array", "items": record(name=TEXT), "minItems": 2, "maxItems": 3},
    {"type": "array", "prefixItems": [{"type": "integer", "multipleOf": 5}, TEXT], "items": False},
    {"oneOf": [record(kind={"const": "cat"}, lives={"type": "integer"}), record(kind={"const": "café"})]},
    {"$defs": {"node": NODE}, "$ref": "#/$defs/node"},
    {"type": "object", "properties": {"a": TEXT}, "additionalProperties": {"type": "boolean"}},
]
TOPICS = ["a city", "a pet", "the weather", 'the quotation "to be"']


@slow
def test_every_finished_reply_validates():
    with serve(SMOLLM2, "--quant", "q8_0") as server, server.client() as client:

        def ask(seed):
            schema = SCHEMAS[seed % len(SCHEMAS)]
            [choice] = client.chat.completions.create(
                model="any",
                messages=user(f"Describe {TOPICS[seed // len(SCHEMAS) % len(TOPICS)]} briefly, as JSON."),
                response_format={"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}},
                temperature=1,
                seed=seed,
                max_tokens=96,
            ).choices
            if choice.finish_reason == "stop":
                reply = json.loads(choice.message.content)
                jsonschema.validate(reply, schema, format_checker=jsonschema.FormatChecker())
            return choice.finish_reason

        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            finished = list(pool.map(ask, range(200))).count("stop")
    print(f"{finished} of 200 replies finished, and all of those validate")
    assert finished >= 100
