"""The quantized matmul and the paged attention, on their own."""

from jaxinfer.ops.linear import dequantize, matmul
from jaxinfer.ops.paged_attention import attention
from jaxinfer.ops.ragged import RaggedBatch
from jaxinfer.ops.storage import pack

__all__ = ["RaggedBatch", "attention", "dequantize", "matmul", "pack"]
