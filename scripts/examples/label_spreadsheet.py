"""Copies the values of a spreadsheet's first sheet, and adds each row's label and its probability.

After an interruption, the same command resumes. It needs pandas and jaxinfer's `tables` extra.
"""

import argparse
import json
import sys
from pathlib import Path

import pandas as pd

from jaxinfer import JaxinferError, run_batch


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("sheet", type=Path, help="an .xlsx file with the columns' names in its first row")
    parser.add_argument("labelled", type=Path, help="the .xlsx file to write; the job's own files go beside it")
    parser.add_argument("labels", nargs="+", help="such as: billing delivery other")
    parser.add_argument("--column", default="text", help="the column to classify; default: %(default)s")
    args = parser.parse_args()
    if args.labelled.suffix != ".xlsx" or (args.labelled.exists() and args.labelled.samefile(args.sheet)):
        parser.error("the file to write must end in .xlsx, and must not be the input")

    table = pd.read_excel(args.sheet, engine="openpyxl", dtype=object, keep_default_na=False)  # "007" and "NA" stay
    if args.column not in table:
        parser.error(f"there is no column {args.column!r}; give --column with one of {list(table)}")
    output = args.labelled.with_suffix(".jsonl")
    summary = run_batch(
        args.model,
        table[args.column].rename("text").to_frame(),
        output,
        labels=args.labels,
        # The model sees only the prompt, so it names the labels. This part comes first, so that every row shares it.
        system=f"Classify the user's text. Answer with one of these labels and nothing else: {', '.join(args.labels)}.",
        template="{text}",
    )

    with open(output, encoding="utf-8") as file:
        answers = pd.DataFrame(map(json.loads, file))  # in the table's order
    answers["probability"] = [max(each.values()) if isinstance(each, dict) else None for each in answers.probabilities]
    added = answers[["label", "probability", "error"]]
    labelled = table.rename(columns={name: f"input_{name}" for name in added}).join(added)
    with pd.ExcelWriter(args.labelled, engine="openpyxl") as writer:
        labelled.to_excel(writer, index=False)
        for cell in (cell for row in writer.book.active for cell in row if cell.data_type == "f"):
            cell.data_type = "s"  # text that starts with "=" must not become a formula
    print(f"{summary.finished} rows, {summary.errors} with errors")
    return 1 if summary.errors else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (JaxinferError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
