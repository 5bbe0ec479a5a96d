"""Checks structured output on a real model: how many answers are valid, and what the grammar costs.

python scripts/bench/structured_output.py validity HuggingFaceTB/SmolLM2-135M-Instruct
python scripts/bench/structured_output.py cost MODEL.gguf
"""

import argparse
import itertools
import json
import statistics
import sys
from typing import Any

import jsonschema

from jaxinfer import LLM, SamplingParams
from jaxinfer.results import throughput

Json = dict[str, Any]


def record(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def text(longest: int) -> Json:
    return {"type": "string", "maxLength": longest}


def whole(lowest: int, highest: int) -> Json:
    return {"type": "integer", "minimum": lowest, "maximum": highest}


def several(item: Json, fewest: int, most: int) -> Json:
    return {"type": "array", "items": item, "minItems": fewest, "maxItems": most}


TASKS = {
    "Describe a person who loves {}.": record(name=text(30), age=whole(1, 110), retired={"type": "boolean"}),
    "Review {} in a few words.": record(mood={"enum": ["good", "mixed", "bad"]}, stars=whole(1, 5), review=text(80)),
    "List keywords for {}.": several(text(20), 2, 5),
    "Plan an event about {}.": record(title=text(40), day={"type": "string", "format": "date"}),
    "Give a product code for {}.": record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"}),
    "Write an order for {}.": record(items=several(record(name=text(20), count=whole(1, 99)), 1, 3)),
    "Name a place known for {}.": record(place=record(city=text(25), country={"anyOf": [text(25), {"type": "null"}]})),
    "How popular is {}, from 0 to 1?": record(score={"type": "number", "minimum": 0, "maximum": 1}),
    "Outline a talk on {}.": {
        **record(opening={"$ref": "#/$defs/part"}, closing={"$ref": "#/$defs/part"}),
        "$defs": {"part": record(heading=text(30), minutes=whole(1, 60))},
    },
    'Translate "{}" into Chinese.': record(language={"const": "中文"}, translation=text(12)),
}
TOPICS = ["tea", "chess", "volcanoes", "jazz", "bicycles", "crème brûlée", "the Moon", "knitting", "Python", "owls"]
TOPICS += ["sailing", "寿司", "old maps", "robots", "gardening", "opera", "snow", "C:\\Windows", "football", "poetry"]


def ask(question: str) -> list[Json]:
    return [{"role": "user", "content": f"{question} Answer in JSON."}]


def validity(llm: LLM) -> bool:
    """Ten schemas on twenty topics, sampled with the default settings."""
    rows = list(itertools.product(TOPICS, TASKS))
    params = [SamplingParams(json_schema=TASKS[task], seed=seed, max_tokens=400) for seed, (_, task) in enumerate(rows)]
    results = llm.chat([ask(task.format(topic)) for topic, task in rows], params)
    valid = 0
    for (topic, task), result in zip(rows, results, strict=True):
        try:
            answer = json.loads(result.text)
            jsonschema.validate(answer, TASKS[task], format_checker=jsonschema.FormatChecker())
            valid += 1
        except (ValueError, jsonschema.ValidationError):
            print(f"invalid ({result.finish_reason}): {task.format(topic)} {result.text!r}")
    print(f"{valid} of {len(rows)} answers are valid")
    return valid == len(rows)


def cost(llm: LLM, rows: int, tokens: int, rounds: int) -> None:
    """Alternates free and constrained decoding of equally many tokens."""
    schema = several(record(name={"type": "string"}, age={"type": "integer"}, story={"type": "string"}), 20, 20)
    conversations = [ask(f"Invent twenty people who love {topic}.") for topic in (TOPICS * rows)[:rows]]

    def speed(length: int, **settings: Any) -> float:
        count, seconds = throughput(llm.chat(conversations, SamplingParams(max_tokens=length, **settings)))["decode"]
        return count / seconds

    speed(4, ignore_eos=True), speed(4, json_schema=schema)
    pairs = [(speed(tokens, seed=i, ignore_eos=True), speed(tokens, seed=i, json_schema=schema)) for i in range(rounds)]
    ratios = [constrained / free for free, constrained in pairs]
    free, constrained = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"{rows} rows: free {free:.1f} tokens/s, with a schema {constrained:.1f}; "
        f"ratio {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["validity", "cost"])
    parser.add_argument("model")
    parser.add_argument("--quantize")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8], help="batch sizes for cost")
    parser.add_argument("--tokens", type=int, default=40, help="per row and round, for cost")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with LLM(options.model, quantize=options.quantize, context=1024, speculate=False) as llm:
        if options.check == "validity":
            return 0 if validity(llm) else 1
        for rows in options.rows:
            cost(llm, rows, options.tokens, options.rounds)
    return 0


if __name__ == "__main__":
    sys.exit(main())
