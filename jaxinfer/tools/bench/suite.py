"""`jaxinfer bench`'s loop over rows and rounds."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from tqdm import tqdm

from jaxinfer.errors import CapacityError, warn_once
from jaxinfer.tools.bench.rows import USUAL_ROWS, Row, in_running_order, parse_row
from jaxinfer.tools.bench.runner import Runner


def run_suite(
    model: str, rows: Sequence[Row], *, rounds: int, steps: int, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Without `rows`, runs the usual ones that suit the model. A row that does not fit in memory is reported."""
    with closing(Runner(model, steps, options)) as runner:
        rows = runner.choose(rows or [parse_row(name) for name in USUAL_ROWS], strict=bool(rows))
        report = runner.describe()
        records, skipped = [], {}
        hidden = None if options.get("progress") is None else not options["progress"]
        for row in (bar := tqdm(in_running_order(rows), unit="row", leave=False, disable=hidden)):
            bar.set_description(row.name)
            try:
                records.append(runner.record(row, [runner.measure(row) for _ in range(row.rounds(rounds))]))
            except CapacityError as error:
                skipped[row.name] = str(error)
                warn_once(f"{row.name} is left out: {error}")
        if not records:
            raise CapacityError("no row fits in memory; try a smaller model or shallower rows")
    return {**report, "rows": records, "skipped": skipped}
