"""Reads the front of a text file, however it was saved."""

import codecs
import io
from pathlib import Path

from jaxinfer.errors import InputError

CHARACTERS_PER_TOKEN = 32  # several times what any tokenizer averages, so the rest of a huge file can stay unread
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # starts with UTF-16's mark, so it comes first
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_corpus(path: Path, tokens: int) -> str:
    """Enough text for `tokens` tokens, with every line ending turned into a newline. Pipes work too."""
    not_text = InputError(f"{path} is not text in UTF-8, or UTF-16 with a byte-order mark; save it as UTF-8")
    try:
        with path.expanduser().open("rb") as file:
            head = file.peek(4)
            encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8-sig")
            with io.TextIOWrapper(file, encoding) as reader:
                text = reader.read(CHARACTERS_PER_TOKEN * tokens)
    except OSError as error:
        raise InputError(f"cannot read the text file {path}: {error.strerror}") from None
    except UnicodeError:
        raise not_text from None
    if "\0" in text:
        raise not_text
    if not text.strip():
        raise InputError(f"{path} is empty; give a text of a few thousand words")
    return text
