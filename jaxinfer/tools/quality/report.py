"""A quality report as tables and as a plot."""

from pathlib import Path
from typing import Any

from jaxinfer.display import format_table, save_plot

_COLUMNS = ("Perplexity", "Mean KL", "p99 KL", "Same top token")


def _cells(scores: dict[str, Any]) -> list[str]:
    perplexity = "-" if scores["perplexity"] is None else f"{scores['perplexity']:.3f}"
    return [perplexity, f"{scores['mean_kl']:.3g}", f"{scores['p99_kl']:.3g}", f"{scores['top_token_agreement']:.2%}"]


def _title(report: dict[str, Any]) -> str:
    baseline = report["reference"] or "its own f16 cache"
    return f"{report['model']}: {report['tokens']:,} tokens in windows of {report['window']:,}, against {baseline}"


def format_report(report: dict[str, Any]) -> str:
    settings = report["settings"]
    overall = [[setting["name"], f"{setting['bytes_per_token']:,}", *_cells(setting)] for setting in settings]
    by_depth = [
        [setting["name"], f"{band['start']}-{band['end'] - 1}", *_cells(band)]
        for setting in settings
        for band in setting["by_depth"]
    ]
    tables = [
        format_table(["Setting", "Bytes per token", *_COLUMNS], overall),
        format_table(["Setting", "Depth", *_COLUMNS], by_depth),
    ]
    return "\n\n".join([_title(report), *tables])


def plot_report(report: dict[str, Any], path: Path) -> None:
    with save_plot(path, _title(report), panels=3) as panels:
        for axes, key, label in zip(panels, ("mean_kl", "p99_kl", "top_token_agreement"), _COLUMNS[1:], strict=True):
            for setting in report["settings"][1:] or report["settings"]:
                bands = setting["by_depth"]
                axes.plot([band["end"] for band in bands], [band[key] for band in bands], "o-", label=setting["name"])
            axes.set(xlabel="Depth, up to (tokens)", ylabel=label)
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:,.0f}")
            if key.endswith("kl") and any(setting[key] > 0 for setting in report["settings"]):
                axes.set_yscale("log", nonpositive="mask")
        panels[0].legend()
