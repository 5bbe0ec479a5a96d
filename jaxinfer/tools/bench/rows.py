"""The benchmark's rows: what each name asks an engine to do."""

import random
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from jaxinfer.config import cache_format
from jaxinfer.errors import InputError

RANDOM_WEIGHTS = "random weights"  # in a model's name, labels its figures
SHORT_PROMPT = 4  # tokens before a decode row starts
DECODE_STEPS = 16
TEXT_TOKENS = 128  # tokens written by a text row
TEXT_PROMPT = 320  # room for its prompt
MAX_SEQUENCES = 256

ROW_HELP = (
    "prefill-TOKENS, prefill-TOKENS-at-DEPTH, decode-SEQUENCES, depth-TOKENS (q4 cache), depth-TOKENS-CACHE, "
    "rewrite and write (with prompt lookup), rewrite-plain, write-plain, start-warm, start-cold, memory"
)

USUAL_ROWS = (
    *("memory", "prefill-512", "prefill-4096", "decode-1", "decode-4", "decode-16"),
    *("depth-2048", "depth-8192", "depth-32768", "depth-2048-f16", "depth-8192-f16"),
    *("rewrite", "rewrite-plain", "write", "write-plain", "start-warm", "start-cold"),
)

Kind = Literal["prefill", "decode", "depth", "rewrite", "write", "start", "memory"]
_LETTER = (
    "Dear neighbours, on Saturday the water in our building will be turned off from eight in the morning until about "
    "two in the afternoon. A plumber is coming to replace the main valve in the cellar, which has been leaking since "
    "the spring. Please fill a few bottles the evening before, and do not start your washing machine or dishwasher "
    "during those hours. When the water comes back it may look brown for a minute, so let the tap run before you drink "
    "from it. The plumber also needs to reach the pipes behind the bicycle rack, and we ask you to move your bicycles "
    "into the yard by Friday night. If you are away that weekend, leave your key with the caretaker on the ground "
    "floor. We are sorry for the trouble, and we thank you for your patience."
)

TEXTS = {
    "rewrite": f"Copy this letter word for word, but change Saturday to Sunday.\n\n{_LETTER}",
    "write": "Write a long story about a lighthouse keeper who finds something strange on the beach.",
}


@dataclass(frozen=True)
class Row:
    name: str
    kind: Kind
    prompt: int = SHORT_PROMPT  # tokens that are computed before the first new one
    depth: int = 0  # tokens of random cache that come before those
    sequences: int = 1
    kv_cache: str = "f16"
    speculate: bool = False
    cold: bool = False  # whether the compile cache starts empty

    @property
    def unit(self) -> str:
        return {"start": "s", "memory": "GiB"}.get(self.kind, "tokens/s")

    @property
    def needs_text(self) -> bool:
        return self.kind in ("rewrite", "write")

    def rounds(self, wanted: int) -> int:
        return 1 if self.kind == "memory" else wanted

    def length(self, steps: int) -> int:
        """The longest that one sequence gets, if decode rows take `steps` steps."""
        written = TEXT_TOKENS if self.needs_text else steps * (self.kind in ("decode", "depth"))
        return self.depth + self.prompt + written + 1


def parse_row(text: str) -> Row:
    name = text.strip().lower()
    number = r"([1-9][0-9]{0,7})"
    if match := re.fullmatch(rf"prefill-{number}(?:-at-{number})?", name):
        return Row(name, "prefill", prompt=int(match[1]), depth=int(match[2] or 0))
    if match := re.fullmatch(rf"decode-{number}", name):
        if int(match[1]) > MAX_SEQUENCES:
            raise InputError(f"row {text!r} has too many sequences; the most is {MAX_SEQUENCES}")
        return Row(name, "decode", sequences=int(match[1]))
    if match := re.fullmatch(rf"depth-{number}(?:-(\w+))?", name):
        # A prompt of one token would be decoded along with the next ones, before the clock starts.
        return Row(name, "depth", prompt=2, depth=int(match[1]), kv_cache=cache_format(match[2] or "q4").name)
    if name in ("rewrite", "rewrite-plain"):
        return Row(name, "rewrite", prompt=TEXT_PROMPT, speculate=name == "rewrite")
    if name in ("write", "write-plain"):
        return Row(name, "write", prompt=TEXT_PROMPT, speculate=name == "write")
    if name in ("start-warm", "start-cold"):
        return Row(name, "start", cold=name == "start-cold")
    if name == "memory":
        return Row(name, "memory", prompt=512)
    raise InputError(f"{text!r} is not a benchmark row; the rows are {ROW_HELP}")


def in_running_order(rows: Iterable[Row]) -> list[Row]:
    """A process's peak memory never falls, so that row runs before the others."""
    return sorted(dict.fromkeys(rows), key=lambda row: row.kind != "memory")


def random_prompts(count: int, length: int, vocab_size: int) -> list[list[int]]:
    """The same ids for every engine and round."""
    rng = random.Random(0)
    return [rng.choices(range(vocab_size), k=length) for _ in range(count)]
