"""Builds the fixtures in tests/data/drafts: tiny random targets and drafts, and llama.cpp's logits for their guesses.

It needs torch, transformers and llama-cpp-python, and none of jaxinfer: the fixtures are its outside reference.
"""

import argparse
import ctypes
import json
import runpy
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import llama_cpp as lc
import numpy as np
import torch
from safetensors.torch import load_file, save_file

DATA = Path(__file__).parents[1] / "tests" / "data" / "drafts"
VOCABULARY, WIDTH, FFN_WIDTH, HEAD, RANK, MASK = 320, 64, 96, 32, 32, 300
# Each round verifies three guesses and keeps this many, so that anchors fall on both sides of a page's end.
PROMPT, VERIFIED, KEPT = 50, 3, (2, 0, 3, 1, 3, 0, 1, 3)
HEAD_STEPS = 4
SIZES = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": FFN_WIDTH, "head_dim": HEAD}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512, "rms_norm_eps": 1e-5}
SIZES |= {"hidden_act": "silu", "dtype": "bfloat16"}
LOOPED = {"architectures": ["NanbeigeForCausalLM"], "model_type": "nanbeige", "num_hidden_layers": 3, "num_loops": 2}
BODY = {"model_type": "qwen3", "num_hidden_layers": 2, "rope_theta": 7e7, "num_target_layers": 6}
BODY |= {"layer_types": ["full_attention"] * 2, "sliding_window": None, "use_sliding_window": False}
DSPARK = {"architectures": ["Qwen3DSparkModel"], "markov_rank": RANK, "markov_head_type": "vanilla"}
TAPS = {"mask_token_id": MASK, "target_layer_ids": [0, 2, 4]}  # 2 is the last layer of the first pass
DRAFTS: dict[str, dict[str, Any]] = {
    "dspark": DSPARK  # laid out as Nanbeige4.2-3B's
    | {"block_size": 7}
    | {"dflash_config": TAPS | {"projector_type": "dspark", "enable_confidence_head": True, "attention_mode": "gqa"}},
    "dspark-causal": DSPARK | TAPS | {"block_size": 4, "sample_from_anchor": False, "is_causal": True},
    "dflash": {"architectures": ["DFlashDraftModel"], "input_embedding_scale": 3.0}  # with tables of its own
    | {"dflash_config": {"block_size": 8, "mask_token_id": MASK, "target_layer_ids": [3, 1]}},
}
HEADS = ("qwen35", "qwen35moe")  # the fixtures of tests/data/families that get a head

Shapes = dict[str, tuple[int, ...]]


def random_weights(shapes: Shapes, norm_center: float = 1.0) -> dict[str, torch.Tensor]:
    def draw(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        values = torch.randn(shape)
        if len(shape) == 1:
            return norm_center * ("norm" in name) + 0.2 * values
        return values if "embed_tokens" in name or "markov_w1" in name else values * shape[-1] ** -0.5

    return {name: draw(name, shape).to(torch.bfloat16) for name, shape in shapes.items()}


def layer_shapes(prefix: str, layers: int, qk_norm: bool) -> Shapes:
    shapes: Shapes = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes |= {f"self_attn.{x}_proj": (heads * HEAD, WIDTH) for x, heads in (("q", 4), ("k", 2), ("v", 2))}
    shapes |= {"self_attn.o_proj": (WIDTH, 4 * HEAD), "mlp.down_proj": (WIDTH, FFN_WIDTH)}
    shapes |= {f"mlp.{x}_proj": (FFN_WIDTH, WIDTH) for x in ("gate", "up")}
    shapes |= {f"self_attn.{x}_norm": (HEAD,) for x in "qk" * qk_norm}
    each = {f"{prefix}layers.{n}.{name}.weight": shape for n in range(layers) for name, shape in shapes.items()}
    return each | {f"{prefix}norm.weight": (WIDTH,)}


def write_folder(folder: Path, config: dict[str, Any], weights: dict[str, torch.Tensor]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n", encoding="utf-8")
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_looped(folder: Path) -> Path:
    tables = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (VOCABULARY, WIDTH))
    return write_folder(folder, SIZES | LOOPED, random_weights(layer_shapes("model.", 3, False) | tables))


def write_draft(name: str) -> Path:
    config = SIZES | BODY | DRAFTS[name]
    taps = len(config.get("dflash_config", config)["target_layer_ids"])
    shapes = layer_shapes("", 2, True) | {"fc.weight": (WIDTH, taps * WIDTH), "hidden_norm.weight": (WIDTH,)}
    if name == "dflash":
        shapes |= dict.fromkeys(("embed_tokens.weight", "lm_head.weight"), (VOCABULARY, WIDTH))
    else:
        shapes |= {f"markov_head.markov_w{n}.weight": (VOCABULARY, RANK) for n in (1, 2)}
    if name == "dspark":
        shapes |= {"confidence_head.proj.weight": (1, WIDTH + RANK), "confidence_head.proj.bias": (1,)}
    return write_folder(DATA / name, config, random_weights(shapes))


def write_with_head(name: str) -> Path:
    """The head's layer has the shapes of the model's last. Qwen3.5's folders keep norms as their distance from 1."""
    source = DATA.parent / "families" / name
    config, weights = json.loads((source / "config.json").read_bytes()), load_file(source / "model.safetensors")
    last = f"layers.{config['num_hidden_layers'] - 1}."
    shapes = {f"mtp.layers.0.{key.split(last)[1]}": tuple(x.shape) for key, x in weights.items() if last in key}
    shapes |= {f"mtp.{norm}.weight": (WIDTH,) for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    head = random_weights(shapes | {"mtp.fc.weight": (WIDTH, 2 * WIDTH)}, norm_center=0)
    return write_folder(DATA / name, config | {"mtp_num_hidden_layers": 1}, weights | head)


def convert(checkout: Path, folder: Path, scratch: Path, *flags: str) -> Path:
    """Writes the fixture's GGUF, and returns the same in float32. Neither has a vocabulary."""
    sys.path[:0] = str(checkout), str(checkout / "gguf-py")
    from conversion import base, llama, qwen

    def no_vocabulary(model: Any) -> None:
        model.gguf_writer.add_tokenizer_model("none")
        model.gguf_writer.add_vocab_size(VOCABULARY)

    for model in (base.TextModel, llama.LlamaModel, qwen.Qwen2Model):
        model.set_vocab = no_vocabulary
    for kind, parent in (("bf16", DATA), ("f32", scratch)):
        path = parent / f"{folder.name}.gguf"
        sys.argv = ["convert", str(folder), "--outtype", kind, "--outfile", str(path), *flags]
        runpy.run_path(str(checkout / "convert_hf_to_gguf.py"), run_name="__main__")
    return path


class Context:
    """One sequence in llama.cpp, all in float32."""

    def __init__(self, path: Path, **settings: Any) -> None:
        loading, options = lc.llama_model_default_params(), lc.llama_context_default_params()
        loading.load_mtp = True
        self.model = lc.llama_model_load_from_file(bytes(path), loading)
        usual = {"n_ctx": 256, "n_threads": 1, "n_threads_batch": 1, "flash_attn_type": 0}
        for name, value in (usual | {"type_k": lc.GGML_TYPE_F32, "type_v": lc.GGML_TYPE_F32} | settings).items():
            setattr(options, name, value)
        self.context = lc.llama_init_from_model(self.model, options)
        if not self.context:
            raise SystemExit(f"llama.cpp cannot run {path}")

    def run(self, first: int, tokens: Sequence[int] | None, vectors: np.ndarray | None = None) -> None:
        """Forgets the positions from `first` on, and computes them from tokens, vectors, or tokens with a state."""
        memory = lc.llama_get_memory(self.context)
        if not lc.llama_memory_seq_rm(memory, 0, first, -1):
            raise SystemExit("llama.cpp cannot take these tokens back")
        batch = lc.llama_batch_ext_init(self.context)
        for at in range(len(tokens or vectors)):
            row = None if vectors is None else np.ascontiguousarray(vectors[at], np.float32)
            vector = row is not None and lc.llama_embd(row.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(row))
            if tokens is None:
                index = lc.llama_batch_ext_add_embd(batch, 0, vector)
            else:
                index = lc.llama_batch_ext_add_token(batch, 0, tokens[at])
                lc.llama_batch_ext_set_output_logits(batch, index, True)
                if vector:
                    lc.llama_batch_ext_set_embd_state(batch, index, vector)
            lc.llama_batch_ext_set_pos(batch, index, (ctypes.c_int32 * 4)(*[first + at] * 3, 0))
        if lc.llama_process(self.context, lc.LLAMA_PROCESS_TYPE_DECODE, batch):
            raise SystemExit("llama.cpp failed in a step")
        lc.llama_batch_ext_free(batch)

    def read(self, getter: Any, rows: int, columns: int, *arguments: int) -> np.ndarray:
        return np.ctypeslib.as_array(getter(self.context, *arguments), (rows, columns)).copy()


def anchors() -> list[int]:
    return (PROMPT + np.cumsum([0, *(kept + 1 for kept in KEPT)])).tolist()


def steps(tokens: list[int]) -> Iterator[tuple[int, list[int], int]]:
    """The target's steps: the first position, the tokens, and where the next anchor is. Rejected guesses are wrong."""
    yield 0, tokens[:PROMPT], PROMPT
    for first, kept in zip(anchors(), KEPT, strict=False):
        fed = tokens[first : first + 1 + VERIFIED]
        yield first, [token ^ (index > kept) for index, token in enumerate(fed)], first + kept + 1


def block_rounds(target_path: Path, path: Path, name: str, tokens: list[int]) -> dict[str, np.ndarray]:
    """As llama.cpp's common/speculative.cpp drives a DFlash or DSpark draft."""
    config = DRAFTS[name] | DRAFTS[name].get("dflash_config", {})
    size, target = config["block_size"], Context(target_path)
    draft = Context(path, ctx_other=target.context)
    layers = lc.llama_model_target_layer_ids(draft.model)[: lc.llama_model_target_layer_ids_n(draft.model)]
    for layer in layers:
        lc.llama_set_embeddings_layer_inp(target.context, layer, True)
    lc.llama_set_embeddings_nextn(draft.context, True, True)
    lc.llama_set_causal_attn(draft.context, config.get("is_causal", False))
    logits, confidence = [], []
    for first, fed, anchor in steps(tokens):
        target.run(first, fed)
        tapped = [target.read(lc.llama_get_embeddings_layer_inp, len(fed), WIDTH, layer) for layer in layers]
        draft.run(first, None, np.concatenate(tapped, 1))
        draft.run(anchor, [tokens[anchor], *[MASK] * (size - 1)])
        logits.append(draft.read(lc.llama_get_logits, size, VOCABULARY)[name != "dspark" :])
        if name == "dspark":
            confidence.append(draft.read(lc.llama_get_embeddings_nextn, size, WIDTH)[:, 0])
    return {"logits": np.array(logits)} | ({"confidence": np.array(confidence)} if confidence else {})


def head_rounds(path: Path, tokens: list[int]) -> dict[str, np.ndarray]:
    """As it drives a head. The recurrent target cannot take tokens back, so it reads the accepted ones in one go."""
    target, head = Context(path), Context(path, ctx_type=lc.LLAMA_CONTEXT_TYPE_MTP)
    lc.llama_set_embeddings_nextn(target.context, True, False)
    lc.llama_set_embeddings_nextn(head.context, True, True)
    target.run(0, tokens)
    before = np.concatenate([np.zeros((1, WIDTH)), target.read(lc.llama_get_embeddings_nextn, len(tokens), WIDTH)])
    logits = []
    for first, _, anchor in steps(tokens):
        head.run(first, tokens[first:anchor], before[first:anchor])
        token, state = tokens[anchor], before[anchor : anchor + 1]
        for step in range(HEAD_STEPS):
            head.run(anchor + step, [token], state)
            logits.append(head.read(lc.llama_get_logits, 1, VOCABULARY)[0])
            token, state = int(logits[-1].argmax()), head.read(lc.llama_get_embeddings_nextn, 1, WIDTH)
    return {"logits": np.array(logits).reshape(-1, HEAD_STEPS, VOCABULARY)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="of llama.cpp, for its converter")
    checkout = parser.parse_args().checkout
    torch.manual_seed(0)
    tokens = np.random.default_rng(0).integers(4, MASK, anchors()[-1] + 1 + VERIFIED).tolist()
    common = {"tokens": tokens, "anchors": anchors(), "verified": VERIFIED}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        DATA.mkdir(exist_ok=True)
        looped = write_looped(scratch / "looped")
        target = convert(checkout, looped, scratch)
        for name in DRAFTS:
            draft = convert(checkout, write_draft(name), scratch, "--target-model-dir", str(looped))
            np.savez(DATA / name, **common, **block_rounds(target, draft, name, tokens))
        for name in HEADS:
            model = write_with_head(name)
            np.savez(DATA / name, **common, **head_rounds(convert(checkout, model, scratch), tokens))


if __name__ == "__main__":
    main()
