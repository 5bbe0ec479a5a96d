"""Builds tests/data/retrieval: llama.cpp's conversions of two tiny folders, and its vectors and scores for them.

It needs llama-cpp-python, and a checkout of llama.cpp whose converter has torch and transformers. Run it from the root.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import llama_cpp
import numpy as np

from tests.retrieval_models import DATA, INSTRUCTION, QUERY, TEXTS, write_embedder, write_reranker

# The converter knows a tokenizer's splitting by a hash of its tokens, and has none for this tiny one.
CONVERT = """
import runpy, sys
checkout = sys.argv.pop(1)
sys.path[:0] = checkout, checkout + "/gguf-py"
from conversion import base
base.TextModel.get_vocab_base_pre = lambda model, tokenizer: "gpt-2"
runpy.run_path(checkout + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def pooled(path: Path, texts: list[str], pooling: int, count: int) -> np.ndarray:
    """The first `count` values of each text's pooled result. llama.cpp tokenizes, and adds any end token itself."""
    peer = llama_cpp.Llama(str(path), embedding=True, pooling_type=pooling, n_ctx=512, n_threads=1, verbose=False)
    results = []
    for text in texts:
        peer._ctx.kv_cache_clear()
        peer._batch.reset()
        peer._batch.add_sequence(peer.tokenize(text.encode(), special=True), 0, True)
        peer._ctx.decode(peer._batch)
        results.append(llama_cpp.llama_get_embeddings_seq(peer.ctx, 0)[:count])
    return np.array(results, np.float32)


def vectors(texts: list[str], pooling: int = llama_cpp.LLAMA_POOLING_TYPE_UNSPECIFIED) -> np.ndarray:
    values = pooled(DATA / "embedder.gguf", texts, pooling, 32)
    return values / np.linalg.norm(values, axis=1, keepdims=True)


def scores() -> np.ndarray:
    path = DATA / "reranker.gguf"
    template = llama_cpp.Llama(str(path), vocab_only=True, verbose=False).metadata["tokenizer.chat_template.rerank"]
    prompts = [template.format(query=QUERY, document=text) for text in TEXTS]
    return pooled(path, prompts, llama_cpp.LLAMA_POOLING_TYPE_UNSPECIFIED, 1)[:, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", help="of llama.cpp")
    parser.add_argument("--python", default=sys.executable, help="the one that runs the converter")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # The converter knows a reranker by its folder's name. The files get other names, so that tests cannot.
        folders = {
            "embedder": write_embedder(Path(scratch, "e")),
            "reranker": write_reranker(Path(scratch, "Qwen3-Reranker")),
        }
        for name, folder in folders.items():
            options = ["--outtype", "f32", "--model-name", "tiny", "--outfile", str(DATA / f"{name}.gguf")]
            subprocess.run([args.python, "-c", CONVERT, args.checkout, str(folder), *options], check=True)
    np.savez(
        DATA / "llama_cpp.npz",
        last=vectors(TEXTS),
        mean=vectors(TEXTS, llama_cpp.LLAMA_POOLING_TYPE_MEAN),
        query=vectors([f"Instruct: {INSTRUCTION}\nQuery:{QUERY}"]),
        scores=scores(),
    )


if __name__ == "__main__":
    main()
