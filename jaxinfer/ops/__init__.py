"""The quantized matmul and the paged attention, on their own."""

from jaxinfer.backends.storage import pack
from jaxinfer.cache.ragged import RaggedBatch
from jaxinfer.ops.linear import dequantize, matmul
from jaxinfer.ops.paged_attention import attention

__all__ = ["RaggedBatch", "attention", "dequantize", "matmul", "pack"]
