"""`jaxinfer merge`: one output from the shards of a job."""

from typing import Annotated

from typer import Argument, Option

from jaxinfer.cli.batch import report
from jaxinfer.cli.options import JsonFlag


def merge(
    shards: Annotated[list[str], Argument(help="Every shard's output, in any order, each with its state beside it.")],
    output: Annotated[str, Option("--output", "-o", help="The file to write.")],
    as_json: JsonFlag = False,
) -> None:
    """Join the shards of a batch job into the output of one run."""
    from jaxinfer.batch.merge import merge_shards

    report(merge_shards(shards, output), as_json)
