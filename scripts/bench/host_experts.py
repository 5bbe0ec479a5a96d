"""What a layer's trip to experts in RAM costs beside the kernels, with two CPU devices as the card and its host.

The model has 40 layers as wide as Qwen3.6-35B-A3B's and next to no weights, so that the difference shows.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
sys.path.append(str(Path(__file__).resolve().parents[1]))

from build_random_model import Shape, build

from jaxinfer import LLM, SamplingParams

LAYERS, ROUNDS, STEPS = 40, 7, 64
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 1, "moe_intermediate_size": 256, "norm_topk_prob": True}
SHAPE = Shape("Thin", "qwen3_moe", LAYERS, 2048, 256, 2, 512, 512, 1e4, kv_heads=1, settings=EXPERTS)
PLACEMENTS: dict[str, dict] = {
    "one device": {},
    "experts in RAM": {"expert_placement": "host"},
    "experts and pages in RAM": {"expert_placement": "host", "kv_placement": "host"},
}


def layer_microseconds(llm: LLM) -> float:
    params = SamplingParams(max_tokens=1 + STEPS, temperature=0, ignore_eos=True)
    return llm.generate([[5] * 64], params)[0].timings.decode / STEPS / LAYERS * 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        build(SHAPE, model := Path(folder) / "thin.gguf")
        llms = {
            name: LLM(model, max_batch=1, speculate="off", progress=False, **own) for name, own in PLACEMENTS.items()
        }
        rounds = [[layer_microseconds(llm) for llm in llms.values()] for _ in range(1 + ROUNDS)][1:]
    for number, name in enumerate(llms):
        times, more = [own[number] for own in rounds], [own[number] - own[0] for own in rounds]
        spread = f"{statistics.median(more):+.0f}, from {min(more):+.0f} to {max(more):+.0f}"
        print(f"{name}: {statistics.median(times):.0f} µs a layer ({spread})")


if __name__ == "__main__":
    main()
