"""Talks to a model, with every GPU kernel executed as compiled for a card. Usage: python -m tools.ptx.ask MODEL

It fails unless each answer names the capital that was asked for. The first exchange is shorter than a page of the
cache, so it takes the later ones to read a quantized page.
"""

import argparse
import sys
import time

import jax

from jaxinfer import LLM, SamplingParams
from jaxinfer.errors import JaxinferError
from tools.ptx import hook, program

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome"}


def converse(llm: LLM) -> None:
    messages = []
    for country, capital in CAPITALS.items():
        messages.append({"role": "user", "content": f"What is the capital of {country}?"})
        (result,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=12))
        print(messages[-1]["content"], result.text, flush=True)
        if capital not in result.text:
            sys.exit(result.error or f"the answer lacks {capital!r}")
        messages.append({"role": "assistant", "content": result.text})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--card", default="rtx5060", help="a card, or CARD:mosaic")
    parser.add_argument("--kv-cache", default="q4")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")

    began = time.monotonic()
    try:
        backend = hook.install(arguments.card)
        with LLM(arguments.model, backend=backend, kv_cache=arguments.kv_cache, context=512, max_batch=1) as llm:
            converse(llm)
    except JaxinferError as error:
        sys.exit(str(error))
    print(f"{program.launch_count():,} kernels executed in {time.monotonic() - began:.0f} s", file=sys.stderr)
    if not program.launch_count():
        sys.exit("no GPU kernel ran")


if __name__ == "__main__":
    main()
