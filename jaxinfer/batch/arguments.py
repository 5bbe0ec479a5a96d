"""Checks the arguments that choose a job's files and rows."""

import itertools
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxinfer.batch.readers.frames import Frame, as_frame, as_list, is_instance
from jaxinfer.display import split_names
from jaxinfer.errors import InputError, warn_once

_REDO_NAMES = {"errors": "error", "error": "error", "length": "length"}
_YEAR_MS = 365 * 24 * 3600 * 1000
_meetings = itertools.count()


def checked_input(given: Any) -> Path | Frame | Iterable[Any]:
    if isinstance(given, str | os.PathLike):
        return Path(os.path.expanduser(given))
    if frame := as_frame(given):
        return frame
    if hasattr(given, "columns"):
        raise InputError(f"this {type(given).__name__} is not a table of pandas, Polars or Arrow; convert it to one")
    if is_instance(given, "datasets", "DatasetDict") or is_instance(given, "datasets", "IterableDatasetDict"):
        raise InputError(f"this dataset has the splits {list(given)}; pass one of them, as in dataset['train']")
    if isinstance(given, bytes | set | frozenset | Mapping) or not isinstance(given, Iterable):
        raise InputError(f"the input must be a file, a data frame or a list of rows, not {given!r:.60}")
    return as_list(given)


def checked_encoding(encoding: Any, source: Path | Frame | Iterable[Any]) -> str | None:
    if encoding is None:
        return None
    if not isinstance(source, Path):
        raise InputError("encoding applies to a file, and this input is not one")
    try:
        "".encode(encoding)
    except (LookupError, TypeError, ValueError):
        raise InputError(f"encoding={encoding!r:.40} is not known; give one such as cp1252 or shift_jis") from None
    return str(encoding)


def checked_output(given: Any) -> Path:
    """Links are followed, so that every name of one file shares its state and its lock."""
    if not isinstance(given, str | os.PathLike) or os.fspath(given) in ("", "-"):
        raise InputError(f"the output must be a file's path, not {given!r:.60}")
    path = Path(os.path.expanduser(given))
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet", ".gz"):
        warn_once(f"{path} will hold JSON Lines, in spite of its name")
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def checked_prefixes(given: Any) -> list[Path]:
    listed = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    for each in listed:
        if not isinstance(each, str | os.PathLike) or not Path(each).expanduser().is_file():
            raise InputError(f"prefix takes files that save_prefix wrote, and {str(each)!r:.200} is not a file")
    return [Path(each).expanduser() for each in listed]


def checked_redo(redo: Any) -> list[str]:
    """The statuses of the rows to run again."""
    given = [] if redo is None else redo if isinstance(redo, list | tuple | set) else [redo]
    names = split_names(str(name).lower() for name in given)
    if not set(names) <= _REDO_NAMES.keys():
        raise InputError(f"redo takes errors, length or both, not {redo!r:.60}")
    return sorted({_REDO_NAMES[name] for name in names})


def checked_shard(shard: Any, output: Path) -> tuple[int, int, Path]:
    """The shard, their count and the shard's output. Processes of `jax.distributed` each take their own."""
    if shard is None:
        if (own := own_shard()) is None:
            return 0, 1, output
        index, count = own
        return index, count, output.with_stem(f"{output.stem}.shard-{index:0{len(str(count))}}-of-{count}")
    text = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"shard must be I/N with I from 0 to N-1, such as 0/4 to 3/4, not {shard!r:.40}")
    return int(match[1]), int(match[2]), output


def own_shard() -> tuple[int, int] | None:
    """This process's index and the count of them; None if it runs alone."""
    jax = sys.modules.get("jax")
    if jax is None or not jax.distributed.is_initialized() or jax.process_count() == 1:
        return None
    return jax.process_index(), jax.process_count()


def wait_for_all() -> None:
    """JAX aborts every process five minutes after the first one exits, and shards may finish hours apart."""
    from jax._src.distributed import global_state  # the public barrier is a collective, with a timeout of its own

    assert global_state.client is not None
    global_state.client.wait_at_barrier(f"jaxinfer-batch-{next(_meetings)}", _YEAR_MS)


def adapter_names(model: Any, lora: Any) -> list[str]:
    """Those of an `LLM`, or of its `lora` option. `LLM` checks them."""
    if hasattr(model, "engine"):
        return sorted(model.engine.prompts.adapter_names)
    return sorted(map(str, lora)) if isinstance(lora, Mapping) else []
