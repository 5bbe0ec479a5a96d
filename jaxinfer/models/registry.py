"""The families that jaxinfer runs, found by the name a checkpoint gives."""

import re

from jaxinfer.errors import UnsupportedError
from jaxinfer.models.families.gemma3 import GEMMA3
from jaxinfer.models.families.gemma4 import GEMMA4
from jaxinfer.models.families.gpt_oss import GPT_OSS
from jaxinfer.models.families.granite import GRANITE, GRANITE_MOE
from jaxinfer.models.families.lfm2 import LFM2
from jaxinfer.models.families.llama import LLAMA
from jaxinfer.models.families.mistral3 import MISTRAL3
from jaxinfer.models.families.nanbeige import NANBEIGE
from jaxinfer.models.families.ouro import OURO
from jaxinfer.models.families.qwen2 import QWEN2
from jaxinfer.models.families.qwen3 import QWEN3, QWEN3_MOE
from jaxinfer.models.families.qwen35 import QWEN35, QWEN35_MOE
from jaxinfer.models.families.smollm3 import SMOLLM3
from jaxinfer.models.spec import Family

FAMILIES = (
    *(GEMMA3, GEMMA4, GPT_OSS, GRANITE, GRANITE_MOE, LFM2, LLAMA, MISTRAL3, NANBEIGE, OURO),
    *(QWEN2, QWEN3, QWEN3_MOE, QWEN35, QWEN35_MOE, SMOLLM3),
)
CAUSAL_ONLY = "jaxinfer runs only causal models; to embed or rerank, use one such as Qwen3-Embedding or Qwen3-Reranker"
# Architectures and model types in which every token sees the whole text.
_ENCODERS = re.compile(r".*(bert|bidirec).*|mpnet|electra|t5encoder|gemma-embedding|llama-embed|gte|new|nvembed")


def bidirectional(setting: str, where: str) -> UnsupportedError:
    return UnsupportedError(f"{where} is a bidirectional encoder ({setting}), and {CAUSAL_ONLY}")


def family_of_architecture(architecture: object, where: str) -> Family:
    return _find({family.architecture: family for family in FAMILIES}, architecture, where)


def family_of_model_type(model_type: object, where: str) -> Family:
    return _find({name: family for family in FAMILIES for name in family.model_types}, model_type, where)


def _find(families: dict[str, Family], name: object, where: str) -> Family:
    if name == "dflash":
        raise UnsupportedError(f"{where} is a draft, which cannot run alone; load its model, with speculate= naming it")
    if isinstance(name, str) and _ENCODERS.fullmatch(name[:80].lower()):
        raise bidirectional(f"its architecture is {name!r:.80}", where)
    if not isinstance(name, str) or name.lower() not in families:
        found = "names no architecture" if name is None else f"has the architecture {name!r:.80}"
        raise UnsupportedError(
            f"{where} {found}; jaxinfer runs {', '.join(sorted(families))}. A new family is a file in "
            "jaxinfer/models/families, as docs/internals/adding-a-model.md shows"
        )
    return families[name.lower()]
