"""A prefix's state on disk.

Version 2, in the frame of `sources.saving`: the pages in table order, then the window pages that the next token sees,
then the row of recurrent state. Each is its part of every plane of its unit. Version 1 had only the pages, and was
written only for models that have nothing else, so one reader serves both.
"""

from pathlib import Path
from typing import IO

from jaxinfer.cache.pool import Unit
from jaxinfer.config import PAGE_TOKENS
from jaxinfer.engine.core import Engine
from jaxinfer.engine.requests import Task
from jaxinfer.errors import InputError, warn_once
from jaxinfer.scheduling.sequences import Mark, PageStore, Sequence
from jaxinfer.sources.saving import FileFormat, FrameReader

FORMAT = FileFormat(
    name="a saved prefix",
    magic=b"jaxinfer prefix\n",
    version=2,
    max_header_bytes=64 << 20,
    writer="save_prefix",
    remedy="save the prefix again",
    version_remedy="save it again",
    older_versions=(1,),
)
_MUST_MATCH = {"model": "another model", "kv_cache": "another cache type"}


def _places(sequence: Sequence) -> list[tuple[Unit, int]]:
    """Where a sequence of whole pages has its state, in the file's order. A model may have no planes of a unit."""
    if not sequence.tokens:
        return []
    window = [page for _, seen in sorted(sequence.window.items()) for page in seen.pages]
    units = {Unit.PAGE: sequence.pages, Unit.WINDOW_PAGE: window, Unit.ROW: [sequence.tail]}
    return [(unit, place) for unit, places in units.items() for place in places]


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
        FORMAT.write(self.file, {**self.identity, "tokens": self.prompt}, planes)


def save_prefix(engine: Engine, tokens: list[int], identity: dict[str, str], path: Path) -> int:
    """Computes and writes the whole pages of `tokens`. The file appears complete or not at all."""
    tokens = tokens[: len(tokens) // PAGE_TOKENS * PAGE_TOKENS]
    if not tokens:
        warn_once(f"a prefix is kept in pages of {PAGE_TOKENS} tokens, so a shorter one saves no work")
    with FORMAT.create(path) as file:
        task = _Saving(engine, tokens, identity, file)
        if tokens:
            list(engine.run([task]))
        else:
            task.write(Sequence([]))
        if task.failure:
            raise task.failure
        if task.error:
            raise InputError(f"cannot save {path}: {task.error}")
    return len(tokens)


def load_prefix(engine: Engine, identity: dict[str, str], path: Path) -> int:
    """Puts a file's state into the prefix cache, once all of it has passed the checksum."""

    def read(store: PageStore) -> int:
        with FORMAT.open(path) as file:
            return _read_state(engine, store, _checked_tokens(file, identity), file)

    return engine.with_pages(read)


def _read_state(engine: Engine, store: PageStore, tokens: list[int], file: FrameReader) -> int:
    engine.prompts.check_length(len(tokens))
    if not all(0 <= token < engine.runner.config.vocab_size for token in tokens):
        raise file.damaged("it has tokens that the model lacks")
    shapes = {unit: engine.runner.programs.shapes(unit) for unit in Unit}
    sequence = Sequence(tokens)
    try:
        store.attach(sequence, store.resumable(store.match(sequence, len(tokens))))
        known = {(Unit.PAGE, page) for page in sequence.pages}
        store.grow(sequence, len(tokens), store.total)
        store.skip(sequence, len(tokens))
        known |= {(Unit.WINDOW_PAGE, page) for seen in sequence.window.values() if seen.entry for page in seen.pages}
        places = _places(sequence)
        file.expect(sum(like.size * like.dtype.itemsize for unit, _ in places for like in shapes[unit]))
        engine.copy_rows()
        for unit, place in places:
            contents = [file.read_array(like.shape, like.dtype) for like in shapes[unit]]
            if contents and (unit, place) not in known:
                engine.runner.write(unit, place, contents)
        file.check_sum()
        store.keep(sequence)
    finally:
        store.release(sequence)
    return len(tokens)


def _checked_tokens(file: FrameReader, identity: dict[str, str]) -> list[int]:
    tokens, *values = file.fields(["tokens", *identity])
    saved, path = dict(zip(identity, values, strict=True)), file.path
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
