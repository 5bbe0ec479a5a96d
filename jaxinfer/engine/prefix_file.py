"""A prefix's state on disk.

Version 4, in the frame of `sources.saving`: the pages in table order, then the window pages that the next token sees,
then the row of recurrent state. Each is its part of every plane of its unit, a trained draft's last. The header names
that draft and gives its bytes in each unit, so that a reader without it can skip them. It has the digest of the LoRA
adapter too, which is empty for the base model. Version 3 had no adapter, and version 2 no draft.
Version 1 had only the pages, and was written only for models that have nothing else. One reader serves all.
"""

from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxinfer.cache.pool import Unit
from jaxinfer.config import PAGE_TOKENS
from jaxinfer.engine.core import Engine
from jaxinfer.engine.requests import Task
from jaxinfer.errors import InputError, warn_once
from jaxinfer.runtime.runner import Runner
from jaxinfer.scheduling.sequences import Mark, PageStore, Sequence
from jaxinfer.sources.saving import FileFormat, FrameReader

FORMAT = FileFormat(
    name="a saved prefix",
    magic=b"jaxinfer prefix\n",
    version=4,
    max_header_bytes=64 << 20,
    writer="save_prefix",
    remedy="save the prefix again",
    version_remedy="save it again",
    older_versions=(1, 2, 3),
)
_MUST_MATCH = {"model": "another model", "kv_cache": "another cache type"}


def _places(sequence: Sequence) -> list[tuple[Unit, int]]:
    """Where a sequence of whole pages has its state, in the file's order. A model may have no planes of a unit."""
    if not sequence.tokens:
        return []
    window = [page for _, seen in sorted(sequence.window.items()) for page in seen.pages]
    units = {Unit.PAGE: sequence.pages, Unit.WINDOW_PAGE: window, Unit.ROW: [sequence.tail]}
    return [(unit, place) for unit, places in units.items() for place in places]


def _draft_shapes(runner: Runner, unit: Unit) -> list[Any]:
    """The end of `Programs.shapes`."""
    draft, shapes = runner.programs.state.draft, runner.programs.shapes(unit)
    return shapes[len(shapes) - len(draft.planes(unit)) :] if draft else []


def _bytes(shapes: list[Any]) -> int:
    return sum(like.size * like.dtype.itemsize for like in shapes)


class _Saving(Task):
    def __init__(self, engine: Engine, tokens: list[int], identity: dict[str, str], file: IO[bytes]) -> None:
        super().__init__(tokens, [Sequence(list(tokens), settled=len(tokens), ending=Mark.SHARED)])
        self.runner, self.identity, self.file = engine.runner, identity, file
        self.failure: OSError | None = None

    def computed(self, sequence: Sequence) -> None:
        try:
            self.write(sequence)
        except OSError as error:  # it must not end the step, which may be another thread's
            self.failure = error
        except ValueError:
            if not self.file.closed:  # as it is once Ctrl-C has ended the call
                raise
        self.done = True

    def write(self, sequence: Sequence) -> None:
        places = [(unit, place) for unit, place in _places(sequence) if self.runner.programs.shapes(unit)]
        planes = (plane.tobytes() for unit, place in places for plane in self.runner.read(unit, place))
        draft_bytes = [_bytes(_draft_shapes(self.runner, unit)) for unit in Unit]
        FORMAT.write(self.file, {**self.identity, "draft_bytes": draft_bytes, "tokens": self.prompt}, planes)


def save_prefix(engine: Engine, tokens: list[int], identity: dict[str, str], path: Path, adapter: int) -> int:
    """Computes and writes the whole pages of `tokens`. The file appears complete or not at all."""
    tokens = tokens[: len(tokens) // PAGE_TOKENS * PAGE_TOKENS]
    if not tokens:
        warn_once(f"a prefix is kept in pages of {PAGE_TOKENS} tokens, so a shorter one saves no work")
    if tuple(tokens[:PAGE_TOKENS]) in engine.hidden_from_draft:  # the prefix cache may serve those blank pages again
        identity = {**identity, "draft": ""}
    with FORMAT.create(path) as file:
        task = _Saving(engine, tokens, identity, file).with_adapter(adapter)
        if tokens:
            list(engine.run([task]))
        else:
            task.write(Sequence([]))
        if task.failure:
            raise task.failure
        if task.error:
            raise InputError(f"cannot save {path}: {task.error}")
    return len(tokens)


def load_prefix(engine: Engine, identity: dict[str, str], path: Path, digests: list[str]) -> int:
    """Puts a file's state into the prefix cache, once all of it has passed the checksum.

    It serves each of the model's adapters that has the file's digest, whatever its name is now.
    """

    def read(adapter: int, store: PageStore) -> int:
        with FORMAT.open(path) as file:
            sequence = Sequence(_checked_tokens(file, identity), adapter=adapter)
            return _read_state(engine, store, sequence, file, identity["draft"])

    with FORMAT.open(path) as file:
        _checked_tokens(file, identity)
        (saved,) = file.fields(["lora"]) if file.version >= 4 else ("",)
    if saved not in digests:
        how = "with an adapter that is not loaded now" if saved else "without an adapter, and every request now has one"
        raise InputError(f"{path} was saved {how}; load the model as it was then, or save the prefix again")
    return min(engine.with_pages(partial(read, number)) for number, digest in enumerate(digests) if digest == saved)


def _read_state(engine: Engine, store: PageStore, sequence: Sequence, file: FrameReader, draft: str) -> int:
    tokens = sequence.tokens
    engine.prompts.check_length(len(tokens))
    if not all(0 <= token < engine.runner.config.vocab_size for token in tokens):
        raise file.damaged("it has tokens that the model lacks")
    saved_draft, skipped = _saved_draft(file)
    shapes, blanks = {unit: engine.runner.programs.shapes(unit) for unit in Unit}, dict[Unit, list[np.ndarray]]()
    for unit in Unit:
        if draft and saved_draft == draft:
            skipped[unit], blanks[unit] = 0, []
        else:  # the model's own state is all that decides an answer
            blanks[unit] = [np.zeros(like.shape, like.dtype) for like in _draft_shapes(engine.runner, unit)]
            del shapes[unit][len(shapes[unit]) - len(blanks[unit]) :]
    try:
        store.attach(sequence, store.resumable(store.match(sequence, len(tokens))))
        known = {(Unit.PAGE, page) for page in sequence.pages}
        store.grow(sequence, len(tokens), store.total)
        store.skip(sequence, len(tokens))
        known |= {(Unit.WINDOW_PAGE, page) for seen in sequence.window.values() if seen.entry for page in seen.pages}
        places = _places(sequence)
        file.expect(sum(_bytes(shapes[unit]) + skipped[unit] for unit, _ in places))
        engine.copy_rows()
        for unit, place in places:
            contents = [file.read_array(like.shape, like.dtype) for like in shapes[unit]] + blanks[unit]
            file.read_array((skipped[unit],), np.uint8)
            if contents and (unit, place) not in known:
                engine.runner.write(unit, place, contents)
        file.check_sum()
        store.keep(sequence)
    finally:
        store.release(sequence)
    if draft and tokens and saved_draft != draft:
        engine.hidden_from_draft.add(tuple(tokens[:PAGE_TOKENS]))
        warn_once(
            f"{file.path} was saved without this draft, which therefore cannot see the prefix and guesses worse. "
            "Answers stay the same; for full speed, save the prefix again from an LLM that has not loaded this file"
        )
    return len(tokens)


def _saved_draft(file: FrameReader) -> tuple[Any, dict[Unit, int]]:
    """The draft's fingerprint, which is empty without one, and its bytes in each unit."""
    draft, sizes = file.fields(["draft", "draft_bytes"]) if file.version >= 3 else ("", [0] * len(Unit))
    if not isinstance(sizes, list) or len(sizes) != len(Unit) or any(type(n) is not int or n < 0 for n in sizes):
        raise file.damaged("its draft's sizes are not numbers of bytes")
    return draft, dict(zip(Unit, sizes, strict=True))


def _checked_tokens(file: FrameReader, identity: dict[str, str]) -> list[int]:
    names = [*_MUST_MATCH, "backend"]
    tokens, *values = file.fields(["tokens", *names])
    saved, path = dict(zip(names, values, strict=True)), file.path
    if not isinstance(tokens, list) or len(tokens) % PAGE_TOKENS or any(type(token) is not int for token in tokens):
        raise file.damaged("its tokens are not whole pages of ids")
    for name, difference in _MUST_MATCH.items():
        if saved[name] != identity[name]:
            raise InputError(
                f"{path} was saved with {difference} ({name} {saved[name]!r:.60}, not {identity[name]!r}); "
                "load the model as it was then, or save the prefix again"
            )
    if saved["backend"] != identity["backend"]:
        warn_once(f"{path} was saved on the {saved['backend']!r:.20} back end, so results match only within rounding")
    return tokens
