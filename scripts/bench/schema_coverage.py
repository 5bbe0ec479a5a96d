"""Counts how many real schemas compile, in a seeded sample of https://github.com/guidance-ai/jsonschemabench.

python scripts/bench/schema_coverage.py jsonschemabench/data
python scripts/bench/schema_coverage.py jsonschemabench/data --as xml --walks 2

With --walks, random answers are written under each grammar, and the jsonschema package judges those that end.
"""

import argparse
import json
import random
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np
from referencing import Registry

from jaxinfer import JaxinferError, SamplingParams, Tokenizer
from jaxinfer.grammar.choice import ChoiceSampler
from jaxinfer.grammar.constraints import Constraints
from jaxinfer.text.reply.markup import TOOL_FORMATS, ReplyFormat
from jaxinfer.text.reply.output import Output
from jaxinfer.text.tokenizer.bpe import BYTE_OF_SYMBOL, SPLITTINGS
from jaxinfer.text.tokenizer.vocabulary import Vocabulary

LONGEST_WALK = 1500
XML_CLOSE = "\n</parameter>\n"


def byte_constraints() -> tuple[Constraints, np.ndarray]:
    """A vocabulary of bytes, and each token's weight in a walk: those that end things are favoured."""
    tokens, types = [*BYTE_OF_SYMBOL, XML_CLOSE, "</s>"], [1] * 256 + [4, 3]
    splitting = SPLITTINGS["gpt-2"].pre_tokenizer()
    vocabulary = Vocabulary(byte_level=True, tokens=tokens, types=types, merges=[], pre_tokenizer=splitting)
    tokenizer = Tokenizer(vocabulary, "bytes")
    favoured = {b'"': 30.0, b"]": 30.0, b"}": 10.0, b",": 10.0, XML_CLOSE.encode(): 30.0}
    texts = map(tokenizer.token_bytes, range(len(tokens)))
    weights = np.array([favoured.get(text, 1.0 if text.isascii() else 0.02) for text in texts])
    return Constraints(tokenizer, len(tokens)), weights


def start(schema: Any, form: str, shared: Constraints) -> tuple[ChoiceSampler, Output]:
    """Raises a JaxinferError unless the schema compiles and gives the first token's mask."""
    params, reply = SamplingParams(json_schema=schema), ReplyFormat()
    if form != "answer":
        params = SamplingParams(tool_choice="f")
        reply = ReplyFormat(tools=({"name": "f", "parameters": schema},), tool_format=TOOL_FORMATS[form])
    sampler = ChoiceSampler(params.resolved(), 0, [0], shared, reply)
    sampler.mask()
    if sampler.error:
        raise JaxinferError(sampler.error)
    return sampler, Output(shared.tokenizer, [0], reply=reply)


def walk(schema: Any, sampler: ChoiceSampler, output: Output, weights: np.ndarray, seed: int) -> tuple[str, str]:
    """What became of one random answer, and the details if that is a fault."""
    draw = np.random.default_rng(seed)
    for _ in range(LONGEST_WALK):
        mask = sampler.mask()
        assert mask is not None
        chances = weights * np.unpackbits(mask.view(np.uint8), bitorder="little")[: len(weights)]
        if sampler.error or not chances.any():
            return "stuck", str(sampler.error)
        sampler.accept(token := int(draw.choice(len(weights), p=chances / chances.sum())))
        output.push(token)
        if sampler.complete or sampler.ends_turn(token):
            break
    else:
        return "unfinished", ""
    output.finish()
    if sampler.mismatch(output.text, output.tool_calls):
        return "caught by the check", ""
    text = output.tool_calls[0]["function"]["arguments"] if output.tool_calls else output.text
    try:
        jsonschema.validators.validator_for(schema)(schema, registry=Registry()).validate(json.loads(text))
    except (jsonschema.ValidationError, json.JSONDecodeError) as error:
        return "invalid", f"{error!s:.200} in {text!r:.200}"
    except Exception:  # Python's re lacks some patterns, and jsonschema some references
        return "not judged", ""
    return "valid", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="the benchmark's data folder")
    parser.add_argument("--as", dest="form", choices=["answer", *TOOL_FORMATS], default="answer")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--walks", type=int, default=0, help="random answers for each schema")
    options = parser.parse_args()
    warnings.simplefilter("ignore")

    # Ranking by name keeps the sample the same in a copy that lacks a few files.
    names = [path.relative_to(options.folder).as_posix() for path in options.folder.glob("*/*.json")]
    sample = sorted(names, key=lambda name: random.Random(f"{options.seed} {name}").random())[: options.count]
    if len(sample) < options.count:
        parser.error(f"{options.folder} has {len(sample)} schemas in its subfolders")
    shared, weights = byte_constraints()
    compiled, outcomes = 0, Counter[str]()
    for name in sample:
        schema = json.loads((options.folder / name).read_bytes())
        try:
            start(schema, options.form, shared)
        except JaxinferError as error:
            print(f"refused {name}: {error!s:.200}")
            continue
        compiled += 1
        for seed in range(options.walks):
            outcome, details = walk(schema, *start(schema, options.form, shared), weights, seed)
            outcomes[outcome] += 1
            if details:
                print(f"{outcome} {name}: {details}")
    print(
        f"{compiled} of {len(sample)} schemas compile",
        *(f"{count} {kind}" for kind, count in outcomes.items()),
        sep="; ",
    )
    return int(bool(outcomes["stuck"] or outcomes["invalid"]))


if __name__ == "__main__":
    sys.exit(main())
