"""Random pages in place of a prefill, so that a benchmark reaches a depth in moments."""

import jax
import numpy as np

from jaxinfer.runtime.runner import Runner


def fill_randomly(runner: Runner, pages: list[int], tokens: int) -> None:
    """Writes finite values to the pages of a sequence's first `tokens` tokens."""
    random, format = np.random.default_rng(0), runner.sizes.format

    def halves(like: jax.ShapeDtypeStruct, scale: float) -> np.ndarray:
        count = like.size * like.dtype.itemsize // 2
        values = np.resize((scale * random.standard_normal(min(count, 65_521))).astype(np.float16), count)
        return values.view(like.dtype).reshape(like.shape)

    # Packed codes are the bits of finite halves, so they also serve as a sink page's exact tokens.
    keys, values, *ranges = runner.programs.page_shapes()
    contents = [halves(keys, 1), halves(values, 1)]
    contents += [abs(halves(like, 2.0 ** (1 - format.key_bits))) for like in ranges]
    for page in pages[: format.pages_for(tokens)]:
        runner.write_page(page, contents)
