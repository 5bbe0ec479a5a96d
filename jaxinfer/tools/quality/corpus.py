"""Reads the front of a text file, however it was saved."""

import io
import json
from pathlib import Path

from jaxinfer.errors import InputError

CHARACTERS_PER_TOKEN = 32  # several times what any tokenizer averages, so the rest of a huge file can stay unread


def read_corpus(path: Path, tokens: int) -> str:
    """Enough text for `tokens` tokens, with every line ending turned into a newline. Pipes work too."""
    not_text = InputError(f"{path} is not text in UTF-8 or UTF-16; save it as UTF-8")
    try:
        with path.expanduser().open("rb") as file, io.TextIOWrapper(file, json.detect_encoding(file.peek(4))) as reader:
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
