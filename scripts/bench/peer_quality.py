"""llama.cpp's own figures for what `jaxinfer quality` measures, on the same tokens, windows and positions.

Prints JSON: its rotated q8_0 and q4_0 caches against its f16 cache, or with --reference, MODEL against other weights.
Equal `tokens_sha256` in both programs' output shows that they read the same tokens.
"""

import argparse
import json
from pathlib import Path

import psutil
from peer import CACHE_TYPES, PeerContext, PeerModel
from tqdm import tqdm

from jaxinfer.tools.quality.scores import DEFAULT_TOKENS, DEFAULT_WINDOW, compare, cut_windows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file; float weights show the cache's error alone")
    parser.add_argument("text", type=Path)
    parser.add_argument("--kv-cache", nargs="+", choices=CACHE_TYPES)
    parser.add_argument("--reference", type=Path, help="a GGUF file with the baseline's weights")
    parser.add_argument("--tokens", type=int, default=DEFAULT_TOKENS)
    parser.add_argument("--window", type=int, default=DEFAULT_WINDOW)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    args = parser.parse_args()

    model = PeerModel(args.model)
    ids = model.encode(args.text.read_text("utf-8-sig"))
    windows = cut_windows(ids, tokens=args.tokens, window=args.window, bos=model.bos)

    # A quantized value cache needs flash attention, so the baseline uses it too.
    settings = {"reference": (PeerModel(args.reference), "f16")} if args.reference else {}
    caches = args.kv_cache or ([] if args.reference else CACHE_TYPES)
    settings |= {cache: (model, cache) for cache in ["f16", *caches]}
    runs = {
        name: PeerContext(weights, length=args.window, threads=args.threads, cache=cache, flash=True).logits
        for name, (weights, cache) in settings.items()
    }
    with tqdm(total=sum(map(len, windows)), unit="token") as bar:
        report = compare(runs, windows, bar.update)
    print(json.dumps({"engine": "llama.cpp", "model": args.model.name, **report}, indent=2))


if __name__ == "__main__":
    main()
