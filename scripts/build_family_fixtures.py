"""Builds the fixtures in tests/data/families that have the real models' head sizes, wrappers or packing.

It needs transformers, torch and llama-cpp-python, and none of jaxinfer: the fixtures are its outside reference.
"""

import argparse
import ctypes
import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

DATA = Path(__file__).parents[1] / "tests" / "data" / "families"
TOKENS, VOCABULARY = 80, 320
TEXT = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64, "max_position_embeddings": 512}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 2}
LOCAL, GLOBAL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
MXFP4_NAME = "gpt-oss-mxfp4"
# By fixture: the model type, and the settings of its text model and of its image encoder.
MODELS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "qwen35-multimodal": (
        "qwen3_5",
        {
            "num_hidden_layers": 2,
            "layer_types": ["linear_attention", GLOBAL],
            "head_dim": 256,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "mtp_num_hidden_layers": 1,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
        },
        {"depth": 1, "num_heads": 1, "out_hidden_size": 32, "num_position_embeddings": 4},
    ),
    "qwen35moe-multimodal": (
        "qwen3_5_moe",
        {
            "num_hidden_layers": 2,
            "layer_types": ["linear_attention", GLOBAL],
            "head_dim": 256,
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,  # llama.cpp would not widen a matrix of one row
            **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
            "mtp_num_hidden_layers": 1,
            "num_experts": 5,
            "num_experts_per_tok": 3,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
        },
        {"depth": 1, "num_heads": 1, "out_hidden_size": 32, "num_position_embeddings": 4},
    ),
    "gemma3-multimodal": (
        "gemma3",
        {
            "num_hidden_layers": 6,
            "num_attention_heads": 1,
            "sliding_window": 24,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        {"image_size": 32},
    ),
    "gemma4-multimodal": (
        "gemma4",
        {
            "num_hidden_layers": 4,
            "layer_types": [LOCAL, GLOBAL] * 2,
            "num_key_value_heads": 2,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "num_kv_shared_layers": 2,
            "hidden_size_per_layer_input": 0,
            "sliding_window": 24,
            "final_logit_softcapping": 30.0,
        },
        {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 4, "use_clipped_linears": True},
    ),
    "lfm2-multimodal": (
        "lfm2_vl",
        {
            "model_type": "lfm2",
            "architectures": ["Lfm2ForCausalLM"],
            "num_hidden_layers": 2,
            "hidden_size": 64,
            "num_attention_heads": 1,
            "intermediate_size": 130,
            "block_multiple_of": 32,
            "full_attn_idxs": [1],
        },
        {"model_type": "siglip2_vision_model", "num_patches": 4},
    ),
    "mistral3-multimodal": (
        "mistral3",
        {
            "model_type": "ministral3",
            "num_hidden_layers": 1,
            "rope_parameters": {"rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
            | YARN,
        },
        {"model_type": "pixtral", "image_size": 8, "head_dim": 16},
    ),
}


def build_folder(name: str, tokens: np.ndarray) -> np.ndarray:
    """Returns transformers' logits."""
    model_type, text, vision = MODELS[name]
    small = {"projector_hidden_size": 16} if model_type == "lfm2_vl" else {}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=TEXT | text, vision_config=VISION | vision, **small
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    for key, values in model.state_dict().items():
        if values.ndim == 1:  # norms and scales start as constants, which would hide a mistake
            values += 0.2 * torch.randn_like(values)
        elif values.ndim > 1:
            values.normal_(std=values.shape[-1] ** -0.5)
        if model_type == "gemma4" and key.endswith(("q_norm.weight", "k_norm.weight")):
            values *= len(values) ** -0.25  # its scores have no scale of their own
    # Qwen3.5's checkpoints have their experts fused, as transformers holds them.
    model.to(torch.bfloat16).save_pretrained(DATA / name, save_original_format=model_type != "qwen3_5_moe")
    (DATA / name / "generation_config.json").unlink()
    model = transformers.AutoModelForImageTextToText.from_pretrained(DATA / name, dtype=torch.float32)
    if model_type.startswith("qwen3_5"):
        _add_draft_block(DATA / name / "model.safetensors")
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor(tokens)[None].long()).logits[0].numpy()


def build_mxfp4_folder(name: str, tokens: np.ndarray) -> np.ndarray:
    """The gpt-oss fixture with random MXFP4 experts, in the real checkpoint's form. Returns transformers' logits."""
    folder, source = DATA / name, DATA / "gpt-oss"
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    tensors = load_file(source / "model.safetensors")
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, columns, rows = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(121, 124, (experts, rows, columns // 32), dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_bytes()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    expanded = transformers.Mxfp4Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=expanded)
    with torch.no_grad():
        return torch.nn.Module.float(model).eval()(input_ids=torch.tensor(tokens)[None].long()).logits[0].numpy()


def _add_draft_block(path: Path) -> None:
    """Qwen's checkpoints have one, which transformers neither builds nor reads."""
    tensors, last = load_file(path), "model.language_model.layers.1."
    draft = {f"mtp.layers.0.{key.removeprefix(last)}": x.clone() for key, x in tensors.items() if key.startswith(last)}
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        draft[f"mtp.{norm}.weight"] = torch.zeros(32, dtype=torch.bfloat16)
    draft["mtp.fc.weight"] = torch.zeros(32, 64, dtype=torch.bfloat16)
    save_file(tensors | draft, path, {"format": "pt"})


def convert(name: str, checkout: Path, scratch: Path) -> None:
    """Without a vocabulary, since the fixtures take token ids."""
    sys.path[:0] = str(checkout), str(checkout / "gguf-py")
    from conversion import base, gemma, gpt_oss, llama

    def no_vocabulary(model: Any) -> None:
        model.gguf_writer.add_tokenizer_model("none")
        model.gguf_writer.add_vocab_size(VOCABULARY)

    for model in (base.TextModel, gemma.Gemma3Model, gemma.Gemma4Model, gpt_oss.GptOssModel, llama.LlamaModel):
        model.set_vocab = no_vocabulary
    folder = shutil.copytree(DATA / name, scratch / name)
    shutil.copy(DATA / "gemma3" / "tokenizer.json", folder)  # Gemma 3's embedding is cut to this file's size
    sys.argv = ["convert", str(folder), "--outtype", "q8_0", "--outfile", str(DATA / f"{name}.gguf")]
    runpy.run_path(str(checkout / "convert_hf_to_gguf.py"), run_name="__main__")


def peer_logits(path: Path, tokens: np.ndarray, **options: Any) -> np.ndarray:
    peer = llama_cpp.Llama(
        str(path), n_ctx=128, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False, **options
    )
    peer.eval(tokens.tolist())
    return peer.scores[: len(tokens)].copy()


def exact_logits(path: Path, tokens: np.ndarray, scratch: Path) -> np.ndarray:
    """llama.cpp in float32, on the dequantized weights."""
    options, widened = llama_cpp.llama_model_quantize_default_params(), scratch / "float32.gguf"
    options.ftype, options.allow_requantize = llama_cpp.LLAMA_FTYPE_ALL_F32, True
    if llama_cpp.llama_model_quantize(bytes(path), bytes(widened), ctypes.byref(options)):
        raise SystemExit(f"llama.cpp cannot widen {path}")
    return peer_logits(widened, tokens, type_k=llama_cpp.GGML_TYPE_F32, type_v=llama_cpp.GGML_TYPE_F32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="of llama.cpp, for its converter")
    parser.add_argument("names", nargs="*", default=[*MODELS, MXFP4_NAME])
    args = parser.parse_args()
    tokens = np.random.default_rng(0).integers(3, VOCABULARY, TOKENS, np.int32)
    for name in args.names:
        with tempfile.TemporaryDirectory() as scratch:
            folder_logits = (build_mxfp4_folder if name == MXFP4_NAME else build_folder)(name, tokens)
            convert(name, args.checkout, Path(scratch))
            logits = exact_logits(DATA / f"{name}.gguf", tokens, Path(scratch))
        errors = np.sqrt(np.mean((peer_logits(DATA / f"{name}.gguf", tokens) - logits) ** 2, -1))
        np.savez(DATA / name, tokens=tokens, folder_logits=folder_logits, logits=logits, peer_error=np.median(errors))
        print(f"{name}: llama.cpp's own error is {np.median(errors):.4f}")


if __name__ == "__main__":
    main()
