"""Adds a summary to each row of a CSV file. After an interruption, the same command resumes."""

import argparse
import csv
import json
import sys
from pathlib import Path

from jaxinfer import JaxinferError, SamplingParams, run_batch


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("table", help="a CSV or TSV file")
    parser.add_argument("summaries", type=Path, help="the CSV file to write; the job's own files go beside it")
    parser.add_argument("--column", default="text", help="the column to summarize; default: %(default)s")
    args = parser.parse_args()
    if args.summaries.exists() and Path(args.table).exists() and args.summaries.samefile(args.table):
        parser.error("the summaries would overwrite the table")

    answers = args.summaries.with_name(args.summaries.name + ".jsonl")
    summary = run_batch(
        args.model,
        args.table,
        answers,
        SamplingParams(temperature=0, max_tokens=96),
        # The instruction comes first, so that every row shares it.
        template=f"Summarize this text in one sentence.\n\n{{{args.column}}}",
    )
    with answers.open(encoding="utf-8") as lines, args.summaries.open("w", encoding="utf-8-sig", newline="") as file:
        table = csv.writer(file)
        table.writerow(["id", "summary", "error"])
        table.writerows([row["id"], row["text"].strip(), row["error"]] for row in map(json.loads, lines))
    print(f"{summary.finished} rows, {summary.errors} with errors, {summary.cut_by_length} cut by length")
    return 1 if summary.errors else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (JaxinferError, OSError) as error:
        sys.exit(f"error: {error}")
