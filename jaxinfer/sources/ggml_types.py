"""Every tensor type that a GGUF file can name. Those that no back end has a kernel for state only their geometry."""

from gguf.constants import GGML_QUANT_SIZES

from jaxinfer.quant.formats import FORMATS, Format

_NEWER_THAN_GGUF = Format("Q2_0", 42, 64, 18), Format("F8_E4M3", 43, 1, 1)  # listed so as to be refused by name
_IN_GGUF = (Format(kind.name, int(kind), *geometry) for kind, geometry in GGML_QUANT_SIZES.items())

GGML_TYPES = {format.ggml_type: format for format in (*_NEWER_THAN_GGUF, *_IN_GGUF, *FORMATS.values())}
GGML_TYPES_BY_NAME = {format.name: format for format in GGML_TYPES.values()}
