"""The shapes of the random models."""

from build_random_model import SHAPES, Shape

ALL_SHAPES = {
    **SHAPES,
    "tiny": Shape("Tiny", "llama", 1, 256, 256, 2, 512, 512, 1e4, kv_heads=1),  # for the interpreters
    "small": Shape("Small", "llama", 4, 512, 512, 16, 512, 16384, 1e4),  # its cache outweighs all else
}
