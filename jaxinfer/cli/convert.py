"""`jaxinfer convert`."""

import json
import time
from typing import Annotated

from typer import Argument, Option

from jaxinfer.cli.options import JsonFlag, ModelArgument


def convert(
    model: ModelArgument,
    output: Annotated[str, Argument(help="The .gguf file to write.")],
    quantize: Annotated[
        str | None,
        Option(help="q3_k_m, iq4_xs, q4_0, q4_k_m, q5_k_m, q6_k, q8_0 or f16. Default: keep the weights as they are."),
    ] = None,
    revision: Annotated[str | None, Option(help="Pin a hub revision.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")] = False,
    threads: Annotated[int | None, Option(help="CPU threads. Default: all cores.")] = None,
    progress: Annotated[bool | None, Option(help="Show progress bars. Default: on a terminal.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Save a model as a GGUF that llama.cpp also runs."""
    from jaxinfer.sources.files import format_bytes
    from jaxinfer.tools import convert as conversion

    start = time.perf_counter()
    path = conversion.convert(
        model, output, quantize=quantize, revision=revision, overwrite=overwrite, threads=threads, progress=progress
    )
    size, seconds = path.stat().st_size, time.perf_counter() - start
    if as_json:
        print(json.dumps({"path": str(path), "bytes": size, "seconds": round(seconds, 2)}))
    else:
        print(f"wrote {path} ({format_bytes(size)}) in {seconds:.1f} s")
