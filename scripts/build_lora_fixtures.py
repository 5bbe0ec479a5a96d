"""Builds the fixtures in tests/data/lora: adapters for the tiny models, and what PEFT and llama.cpp make of them.

It needs transformers, peft, torch, gguf and llama-cpp-python, and none of jaxinfer: the fixtures are its outside
reference. The folder `version-1` is the exception, which `LoRA.save` wrote and which this script only reads.
"""

import argparse
import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import peft
import torch
import transformers
from build_family_fixtures import DATA as FAMILIES
from build_family_fixtures import peer_logits

DATA = FAMILIES.parent / "lora"
TOKENS = np.random.default_rng(0).integers(3, 320, 80, np.int32)
KEPT = slice(3, None, 8)  # the positions whose logits are stored
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PATTERNS = {"use_rslora": True, "rank_pattern": {r"1\.mlp\.up_proj": 9, "k_proj": 1, "proj": 7}}
PATTERNS |= {"alpha_pattern": {r"layers\.[02]\.self_attn\.q_proj": 11, "down_proj": 2}}
# By base model: PEFT's settings, and whether llama.cpp's converter takes the result.
ADAPTERS: dict[str, tuple[dict[str, Any], bool]] = {
    "smollm3": ({"target_modules": "all-linear", **PATTERNS}, False),
    "qwen35": (
        {"target_modules": [*ATTENTION, "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]},
        False,
    ),
    "lfm2": ({"target_modules": "all-linear"}, True),
    "gemma4": ({"target_modules": "all-linear", "exclude_modules": ["per_layer_model_projection"]}, False),
    "gemma3-multimodal": ({"target_modules": ["q_proj", "v_proj", "gate_proj"]}, False),
    "qwen3moe": ({"target_modules": ATTENTION}, False),
    "gpt-oss": ({"target_modules": ATTENTION, "layers_to_transform": [0]}, False),
}


def base_model(name: str) -> Any:
    auto = transformers.AutoModelForImageTextToText if "multimodal" in name else transformers.AutoModelForCausalLM
    return auto.from_pretrained(FAMILIES / name, dtype=torch.float32, attn_implementation="eager").eval()


def build_adapter(name: str) -> None:
    torch.manual_seed(0)
    model = peft.get_peft_model(base_model(name), peft.LoraConfig(r=2, lora_alpha=3, **ADAPTERS[name][0]))
    for key, values in model.named_parameters():
        if "lora_B" in key:
            values.data.normal_(std=0.1)
    model.peft_config["default"].base_model_name_or_path = f"tests/data/families/{name}"  # not the whole path
    model.save_pretrained(DATA / name)
    (DATA / name / "README.md").unlink()


def from_peft(folder: Path, base: str) -> dict[str, np.ndarray]:
    """Logits, and the gradient of the mean loss for each of the adapter's tensors."""
    model = peft.PeftModel.from_pretrained(base_model(base), folder, is_trainable=True).eval()
    tokens = torch.tensor(TOKENS).long()
    logits = model(input_ids=tokens[None]).logits[0]
    torch.nn.functional.cross_entropy(logits[:-1], tokens[1:]).backward()
    gradients = {
        key.replace(".default", ""): x.grad.numpy() for key, x in model.named_parameters() if x.grad is not None
    }
    return {"peft_logits": logits.detach().numpy()[KEPT], **gradients}


def from_llama_cpp(model: Path, adapter: Path) -> dict[str, np.ndarray]:
    """In float32, on the dequantized weights."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.allow_requantize = llama_cpp.LLAMA_FTYPE_ALL_F32, True
    with tempfile.TemporaryDirectory() as scratch:
        widened = Path(scratch, "float32.gguf")
        if llama_cpp.llama_model_quantize(bytes(model), bytes(widened), ctypes.byref(options)):
            raise SystemExit(f"llama.cpp cannot widen {model}")
        exact = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
        return {"llama_cpp_logits": peer_logits(widened, TOKENS, lora_path=str(adapter), **exact)[KEPT]}


def convert(checkout: Path, folder: Path, base: str) -> dict[str, np.ndarray]:
    path = folder.with_suffix(".gguf")
    options = "--base", FAMILIES / base, "--outtype", "f32", "--outfile", path
    subprocess.run([sys.executable, checkout / "convert_lora_to_gguf.py", folder, *options], check=True)
    return from_llama_cpp(FAMILIES / f"{base}.gguf", path)


def build_gguf_adapter(model: Path, path: Path, roles: str) -> dict[str, np.ndarray]:
    """Random, in F16, for a model that transformers lacks or whose adapters the converter refuses."""
    reader, rng = gguf.GGUFReader(model), np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 3)
    for tensor in reader.tensors:
        if tensor.name.startswith("blk.") and tensor.name.split(".")[2] in roles.split():
            inputs, outputs = map(int, tensor.shape)
            for name, shape, size in ("a", (2, inputs), inputs**-0.5), ("b", (outputs, 2), 0.1):
                writer.add_tensor(f"{tensor.name}.lora_{name}", rng.normal(0, size, shape).astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return from_llama_cpp(model, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="of llama.cpp, for its converter")
    parser.add_argument("names", nargs="*", default=[*ADAPTERS, "nanbeige", "version-1"])
    args = parser.parse_args()
    for name in args.names:
        results = {}
        if name in ADAPTERS:
            build_adapter(name)
            results = from_peft(DATA / name, name)
            results |= convert(args.checkout, DATA / name, name) if ADAPTERS[name][1] else {}
        if name == "qwen35":
            roles = "attn_qkv attn_gate ssm_alpha ssm_out attn_q"
            results |= build_gguf_adapter(FAMILIES / "qwen35.gguf", DATA / "qwen35.gguf", roles)
        if name == "nanbeige":
            roles = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down"
            results = build_gguf_adapter(DATA.parent / "golden" / "nanbeige-q4_k_m.gguf", DATA / "nanbeige.gguf", roles)
        if name == "version-1":
            results = {"peft_logits": from_peft(DATA / name, "smollm3")["peft_logits"]}
            results |= convert(args.checkout, DATA / name, "smollm3")
        np.savez(DATA / name, tokens=TOKENS, **results)


if __name__ == "__main__":
    main()
