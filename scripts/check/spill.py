"""Runs a model with most of its cache in host memory. Prints JSON.

`recall` asks for a fact from the start of a long prompt. `deep` decodes at a great depth, on random pages.
Without an accelerator, two JAX CPU devices play the device and the host.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from recall import QUESTION_ROOM, make_document, make_facts

from jaxinfer import LLM, JaxinferError, SamplingParams
from jaxinfer.tools.bench.process import cpu_name
from jaxinfer.tools.bench.synthetic import run_from_depth
from jaxinfer.tools.quality.measure import read_corpus

FACTS = 10  # one in the middle of each tenth of the text; the first is asked for
DEEP_TOKENS = 4


def recall(llm: LLM, text: Path, tokens: int) -> dict[str, Any]:
    facts = make_facts(FACTS, seed=0)
    document = make_document(read_corpus(text, tokens), facts, llm.tokenizer, tokens)
    question = [{"role": "user", "content": f"{document}\n\n{facts[0].question}"}]
    (result,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=32))
    return {
        "prompt_tokens": len(result.prompt_tokens),
        "fact_at_token": len(llm.tokenizer.encode(document[: document.index(facts[0].sentence)])),
        "fact": facts[0].sentence.strip(),
        "answer": result.text,
        "ok": facts[0].recalled_in(result.text),
    }


def deep(llm: LLM, tokens: int) -> dict[str, Any]:
    params = SamplingParams(temperature=0, max_tokens=DEEP_TOKENS, ignore_eos=True, logprobs=0)
    (result,) = run_from_depth(llm, {llm.engine.prompts.completion([1] * (tokens + 1), params): tokens})
    logprobs = [entry.logprob for entry in result.logprobs or ()]
    return {
        "position": tokens,
        "logprobs": logprobs,
        "seconds_per_token": result.timings.decode / (DEEP_TOKENS - 1),
        "ok": len(logprobs) == DEEP_TOKENS and bool(np.isfinite(logprobs).all()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["recall", "deep"])
    parser.add_argument("model")
    parser.add_argument("text", type=Path, nargs="?", help="the filler around the fact")
    parser.add_argument("--tokens", type=int, required=True, help="the prompt's length, or the depth")
    parser.add_argument("--memory", required=True, help="the device's budget")
    parser.add_argument("--kv-cache", default="q4")
    parser.add_argument("--quantize")
    args = parser.parse_args()
    if args.check == "recall" and args.text is None:
        parser.error("recall needs a text")
    if jax.config.jax_num_cpu_devices < 2:
        jax.config.update("jax_num_cpu_devices", 2)
    context = args.tokens + (QUESTION_ROOM if args.check == "recall" else DEEP_TOKENS + 1)
    options = {"memory": args.memory, "kv_cache": args.kv_cache, "quantize": args.quantize, "speculate": "off"}
    try:
        with LLM(args.model, context=context, **options) as llm:
            if 2 * llm.plan.device_context > args.tokens:
                sys.exit(f"error: {llm.plan.device_context:,} tokens stay on the device; lower --memory to spill most")
            report = recall(llm, args.text, args.tokens) if args.check == "recall" else deep(llm, args.tokens)
            runner: Any = llm.engine.runner
            report |= {
                "pages_on_device": int((runner.pages.device_frame >= 0).sum()),
                "pages_on_host": int((runner.pages.host_frame >= 0).sum()),
                "device": str(runner.bus.device),
                "host": str(runner.bus.host),
                "cpu": cpu_name(),
                "plan": llm.plan.as_dict(),
            }
    except JaxinferError as error:
        sys.exit(f"error: {error}")
    print(json.dumps(report, indent=2))
    sys.exit(not report["ok"])


if __name__ == "__main__":
    main()
