"""Checks and times jaxinfer on this machine's card, and writes a report. It needs no network and no model.

With `--backend interpret` it rehearses on tiny sizes without a card, and its times mean nothing.
"""

import argparse
import os
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from gpu_check import bundle
from gpu_check.jobs import VARIANTS, JobList
from gpu_check.report import TITLES, Report
from gpu_check.shapes import REAL_SHAPES
from gpu_check.supervisor import SCRIPTS, Limits, Supervisor
from gpu_check.unpack import DEFAULT_WORK
from gpu_check.worker import Result
from jaxinfer.config import CACHE_FORMATS
from jaxinfer.errors import InputError, JaxinferError, UnsupportedError
from jaxinfer.quant.formats import FORMATS
from jaxinfer.tools.bench.process import cpu_name
from jaxinfer.tools.bench.rows import parse_row

SECTIONS = [name for name in TITLES if name != "problems"]
USUAL_SECTIONS = [name for name in SECTIONS if name not in ("llama.cpp", "cpu", "families", "tiles", "build")]
_COMMON_FORMATS, _COMMON_CACHES = ["Q4_K", "Q6_K"], ["q4", "f16"]  # checked first
_SHARED_MEMORY = 0.95  # of the card, among jobs that run at once: what a process takes outside its pool is a guess


class Card(NamedTuple):
    description: str
    free_gib: float
    total_gib: float


def find_card() -> Card:
    """The first visible card, to which the jobs are then held."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version,memory.free,memory.total,uuid"]
    command += ["--format=csv,noheader,nounits"]
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        command.append(f"--id={visible.split(',')[0]}")
    try:
        cards = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.splitlines()
        name, driver, free, total, uuid = cards[0].split(", ")
    except (OSError, subprocess.SubprocessError, IndexError, ValueError) as error:
        raise UnsupportedError(
            "nvidia-smi shows no card; install the driver and `jax[cuda13]`, or rehearse with --backend interpret"
        ) from error
    if len(cards) > 1 or visible:
        os.environ["CUDA_VISIBLE_DEVICES"] = uuid
    return Card(f"{name} (driver {driver})", int(free) / 1024, int(total) / 1024)


def timed_row(text: str) -> str:
    try:
        row = parse_row(text)
    except InputError:
        row = None
    if row is None or row.kind not in ("prefill", "decode", "depth") or row.name.count("-") > 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not prefill-TOKENS, decode-SEQUENCES or depth-TOKENS")
    return row.name


def existing_path(text: str) -> Path:
    if not (path := Path(text).expanduser().resolve()).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return path


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--backend", default="gpu", choices=["gpu", "mosaic", "interpret", "interpret-mosaic"])
    add("--output", type=Path, default=Path("gpu-report.md"), help="the log and a saved build go beside it")
    add("--minutes", type=float, default=8, help="whatever still runs after this is ended")
    add("--sections", nargs="+", default=["usual"], choices=["usual", *SECTIONS])
    add("--variants", nargs="+", choices=VARIANTS, help="this card's tiles, an RTX 5060's, and Mosaic GPU; default all")
    add("--shape", nargs="+", default=["nanbeige"], choices=REAL_SHAPES, help="of the models; kernels take the first")
    add("--model", help="a model of yours, in place of the random ones")
    add("--real-model", type=existing_path, help="a trained chat model, for the section `answer`")
    add("--formats", nargs="+", default=[*_COMMON_FORMATS, *FORMATS], choices=FORMATS, type=str.upper)
    add("--caches", nargs="+", default=[*_COMMON_CACHES, *CACHE_FORMATS], choices=CACHE_FORMATS, type=str.lower)
    add("--kv-cache", default="q4", choices=CACHE_FORMATS, type=str.lower, help="of the engine that is timed")
    add("--rows", nargs="+", type=timed_row, help="to time: prefill-TOKENS, decode-SEQUENCES, depth-TOKENS")
    add("--jobs", type=int, default=os.cpu_count() or 1, help="processes at once, builds apart")
    add("--hang-seconds", type=float, default=200, help="a job that gives no result for this long is ended")
    add("--work", type=Path, default=DEFAULT_WORK, help="keeps models, builds and programs for later runs")
    add("--llama-source", type=existing_path, help="the llama-cpp-python sdist; a bundle has its own")
    add("--llama-build", nargs="+", default=[], type=existing_path, help="the parts of a build that `build` saved")
    add("--make-bundle", type=Path, metavar="FILE.pyz", help="run nothing, and pack the check for a host offline")
    add("--wheels", nargs="+", default=[], metavar="REQUIREMENT", help="more that the bundle's host lacks")
    options = parser.parse_args(arguments)
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    if "answer" in options.sections and not options.real_model:
        parser.error("the section `answer` needs --real-model")
    if "usual" in options.sections:
        options.sections = [*USUAL_SECTIONS, *options.sections]
    options.variants = options.variants or (["mosaic"] if "mosaic" in options.backend else VARIANTS)
    for name in ("variants", "shape", "formats", "caches"):
        setattr(options, name, list(dict.fromkeys(getattr(options, name))))
    options.work, options.output = options.work.expanduser().resolve(), options.output.expanduser().resolve()
    if not options.llama_source and (bundled := SCRIPTS.parent / bundle.LLAMA_SOURCE).exists():
        options.llama_source = bundled
    return options


def check(options: argparse.Namespace) -> Report:
    if options.backend.startswith("interpret"):
        card = Card("the interpreter: no card was used, and the times mean nothing", 80, 80)
        model = "tiny, with random weights"
    else:
        card = find_card()
        model = f"{', '.join(REAL_SHAPES[name].title for name in options.shape)} shape, random weights"
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("jax", "flax"))
    host = f"{os.cpu_count()} x {cpu_name()}"
    heading = f"# jaxinfer on {card.description}\n\n{versions}; {host}. Model: {options.model or model}."
    (logs := options.work / "logs").mkdir(parents=True, exist_ok=True)
    report = Report(options.output, heading)
    if "answer" in options.sections and not options.real_model:
        report.add(Result("answer", "Not run", "", "no --real-model was given"))
    for name in [name for name in os.environ if name.startswith(("XLA_CLIENT_MEM", "XLA_PYTHON_CLIENT_"))]:
        print(f"{name}={os.environ.pop(name)} is ignored: each job has a share of the card of its own")
    jobs = JobList(options, card.total_gib, card.free_gib).jobs()
    limits = Limits(60 * options.minutes, options.hang_seconds, options.jobs, _SHARED_MEMORY * card.free_gib)
    Supervisor(jobs, limits, report, logs).run()
    return report


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs end with this process
    try:
        if options.make_bundle:
            bundle.make(options.make_bundle, options.work, options.llama_source, options.wheels)
            return 0
        report = check(options)
    except (JaxinferError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("interrupted")
    finally:
        signal.signal(signal.SIGTERM, before)
    print(f"\n{report}")
    return int(report.failures > 0)
