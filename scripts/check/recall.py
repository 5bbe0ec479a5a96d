"""Hides made-up facts evenly through one long prompt, asks for each, and counts the right answers per cache format.

The document is prefilled once per format; the prefix cache serves the questions. Prints JSON.
"""

import argparse
import json
import random
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxinfer import LLM, JaxinferError, SamplingParams, Tokenizer
from jaxinfer.tools.quality.measure import read_corpus

NAMES = [
    *("Alice", "Boris", "Carmen", "Daniel", "Elena", "Farid", "Greta", "Hugo", "Ingrid", "Jamal"),
    *("Keiko", "Lucas", "Miriam", "Nikolai", "Olivia", "Pedro", "Quentin", "Rosa", "Stefan", "Tessa"),
]
QUESTION_ROOM = 192  # tokens for the chat template, a question and its answer


@dataclass(frozen=True)
class Fact:
    name: str
    code: str

    @property
    def sentence(self) -> str:
        return f"\n\nThe locker code of {self.name} is {self.code}.\n\n"

    @property
    def question(self) -> str:
        return f"What is the locker code of {self.name}? Answer with the number."

    def recalled_in(self, answer: str) -> bool:
        """Only the first number counts, so listing every code earns nothing."""
        return re.findall(r"[0-9]+", answer)[:1] == [self.code]


def make_facts(count: int, seed: int) -> list[Fact]:
    rng = random.Random(seed)
    codes = map(str, rng.sample(range(1000, 10000), count))
    return [Fact(name, code) for name, code in zip(rng.sample(NAMES, count), codes, strict=True)]


def make_document(text: str, facts: list[Fact], tokenizer: Tokenizer, tokens: int) -> str:
    """About `tokens` tokens, with a fact in the middle of each equal stretch of the text."""
    room = tokens - sum(len(tokenizer.encode(fact.sentence, add_bos=False)) for fact in facts)
    ids = tokenizer.encode(text, add_bos=False)
    if not len(facts) <= room <= len(ids):
        sys.exit(f"--tokens must leave room for the facts and not exceed the text's {len(ids):,} tokens")
    words = tokenizer.decode(ids[:room]).split(" ")
    for index, fact in enumerate(facts):
        words[int((index + 0.5) / len(facts) * len(words))] += fact.sentence
    return " ".join(words)


def ask(llm: LLM, document: str, facts: list[Fact]) -> dict[str, Any]:
    conversations = [[{"role": "user", "content": f"{document}\n\n{fact.question}"}] for fact in facts]
    params = SamplingParams(temperature=0, max_tokens=32)
    results = llm.chat(conversations[:1], params)
    results += llm.chat(conversations[1:], params)
    if errors := [result.error for result in results if result.error]:
        sys.exit(f"error: {errors[0]}")
    answers = [
        {"name": fact.name, "code": fact.code, "answer": result.text, "right": fact.recalled_in(result.text)}
        for fact, result in zip(facts, results, strict=True)
    ]
    return {
        "recalled": sum(answer["right"] for answer in answers),
        "prompt_tokens": len(results[0].prompt_tokens),
        "cached_tokens": results[-1].cached_tokens,
        "answers": answers,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="the filler between the facts")
    parser.add_argument("--kv-cache", nargs="+", default=["f16", "q4"])
    parser.add_argument("--tokens", type=int, default=7000)
    parser.add_argument("--facts", type=int, default=len(NAMES), choices=range(2, len(NAMES) + 1), metavar="N")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quantize")
    parser.add_argument("--chat-template", help="a Jinja file, for a model without a template")
    args = parser.parse_args()

    facts = make_facts(args.facts, args.seed)
    document = make_document(read_corpus(args.text, args.tokens), facts, Tokenizer.load(args.model), args.tokens)
    options = {"quantize": args.quantize, "chat_template": args.chat_template, "prefix_cache": True}
    report = {}
    for kv_cache in args.kv_cache:
        with LLM(args.model, kv_cache=kv_cache, context=args.tokens + QUESTION_ROOM, **options) as llm:
            report[kv_cache] = ask(llm, document, facts)
        print(f"{kv_cache}: {report[kv_cache]['recalled']} of {len(facts)} recalled", file=sys.stderr)
    print(json.dumps({"model": args.model, "facts": len(facts), "settings": report}, indent=2))


if __name__ == "__main__":
    try:
        main()
    except JaxinferError as error:
        sys.exit(f"error: {error}")
