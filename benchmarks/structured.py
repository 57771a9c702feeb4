#!/usr/bin/env python3
"""Whether sampled replies fit their random schemas, and what the mask costs in decode speed. Needs jsonschema."""

import argparse
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jsonschema  # type: ignore[import-untyped,import-not-found,unused-ignore]
from servers import post, running

Schema = dict[str, Any]
WORDS = ["name", "size", "city", "tags", "price", "día", 'say "hi"']


def random_schema(rng: random.Random, depth: int) -> Schema:
    """Every value is bounded, so that a reply cannot run out of tokens."""
    leaves: list[Schema] = [
        {"type": "string", "maxLength": rng.randint(1, 20)},
        {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{1,3}$"},
        {"type": "integer", "minimum": rng.randint(-50, 0), "maximum": rng.randint(1, 999)},
        {"type": ["boolean", "null"]},
        {"enum": rng.sample(WORDS, 3)},
    ]
    match rng.randrange(5) if depth else 4:
        case 0 | 1:
            names = rng.sample(WORDS, rng.randint(1, 3))
            properties = {name: random_schema(rng, depth - 1) for name in names}
            return {"type": "object", "properties": properties, "required": names[1:], "additionalProperties": False}
        case 2:
            return {"type": "array", "items": random_schema(rng, depth - 1), "minItems": 1, "maxItems": 3}
        case 3:
            return {"anyOf": [random_schema(rng, depth - 1) for _ in range(2)]}
        case _:
            return rng.choice(leaves)


def is_valid(url: str, seed: int) -> bool:
    schema = random_schema(random.Random(seed), 2)
    body = {"prompt": "JSON:\n", "structured_outputs": {"json": schema}, "seed": seed, "max_tokens": 1000}
    text = post(f"{url}/v1/completions", body)["choices"][0]["text"]
    return bool(jsonschema.Draft202012Validator(schema).is_valid(json.loads(text)))


def seconds(url: str, fields: dict[str, Any]) -> float:
    body = {"prompt": "A list of people, as JSON:\n", "temperature": 0, "max_tokens": 64, "ignore_eos": True}
    began = time.perf_counter()
    tokens: int = post(f"{url}/v1/completions", body | fields)["usage"]["completion_tokens"]
    return (time.perf_counter() - began) / tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", nargs="+", help="the command that starts an engine, after --")
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--pairs", type=int, default=12)
    arguments = parser.parse_args()
    fields = {"name": {"type": "string"}, "age": {"type": "integer"}, "hobbies": {"items": {"type": "string"}}}
    person = {"type": "object", "properties": fields, "required": list(fields)}
    masked = {"structured_outputs": {"json": {"type": "array", "items": person, "minItems": 9}}}
    with running(*arguments.engine) as url, ThreadPoolExecutor(32) as pool:
        valid = sum(pool.map(lambda seed: is_valid(url, seed), range(arguments.samples)))
        print(f"{valid} of {arguments.samples} replies are valid")
        costs = [seconds(url, masked) / seconds(url, {}) - 1 for _ in range(arguments.pairs)]
        low, middle, high = statistics.quantiles(costs)
        print(f"compiling and masking add {middle:+.1%} to a token's time (quartiles {low:+.1%}, {high:+.1%})")


if __name__ == "__main__":
    main()
