"""Which format each matrix gets under a `quantize` setting. The mixes are llama.cpp's, so sizes match its files."""

from dataclasses import dataclass

from jaxinfer.errors import InputError
from jaxinfer.models.spec import ModelSpec
from jaxinfer.quant.formats import F16, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, Format


@dataclass(frozen=True)
class Recipe:
    name: str
    file_type: int  # GGUF's label for the mix
    usual: Format
    output: Format
    sensitive: Format  # for attn_v and ffn_down in about half of the layers

    def format_for(self, name: str, columns: int, spec: ModelSpec) -> Format:
        chosen = self.usual
        if name == ("token_embd.weight" if spec.tied else "output.weight"):
            chosen = self.output
        elif _is_sensitive(name, spec):
            chosen = self.sensitive
        return next(f for f in (chosen, _NARROW_ROWS.get(chosen, F16), F16) if columns % f.block_values == 0)


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("q4_0", 2, Q4_0, Q6_K, Q4_0),
        Recipe("q4_k_m", 15, Q4_K, Q6_K, Q6_K),
        Recipe("q5_k_m", 17, Q5_K, Q6_K, Q6_K),
        Recipe("q6_k", 18, Q6_K, Q6_K, Q6_K),
        Recipe("q8_0", 7, Q8_0, Q8_0, Q8_0),
        Recipe("f16", 1, F16, F16, F16),
    )
}
# For rows that are no multiple of 256. llama.cpp turns Q5_K into Q5_1, which has no kernel here.
_NARROW_ROWS = {Q4_K: Q5_0, Q5_K: Q8_0, Q6_K: Q8_0}


def find_recipe(quantize: str | None) -> Recipe | None:
    key = str(quantize).strip().lower()
    if key != "none" and key not in RECIPES:
        raise InputError(f"quantize={quantize!r} is not known; choose one of {', '.join(RECIPES)}")
    return RECIPES.get(key)


def _is_sensitive(name: str, spec: ModelSpec) -> bool:
    """The first and last eighth of the layers, and every third one between."""
    match name.split("."):
        case ["blk", index, "attn_v", "weight"]:
            layers = spec.config.layers
        case ["blk", index, "ffn_down", "weight"]:
            layers = spec.config.layers * spec.config.num_loops  # llama.cpp counts every pass here
        case _:
            return False
    layer = int(index)
    return layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
