import codecs

import pytest

from jaxinfer.errors import InputError
from jaxinfer.tools.quality.measure import CHARACTERS_PER_TOKEN, read_corpus

TEXT = "Café au lait\n\n漢字 and more\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_files_read_alike_however_they_were_saved(tmp_path, mark, encoding, newline):
    path = tmp_path / "text.txt"
    path.write_bytes(mark + TEXT.replace("\n", newline).encode(encoding))
    assert read_corpus(path, 100) == TEXT


def test_only_the_front_is_read(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(b"a" * 100_000 + b"\xff")
    assert read_corpus(path, 10) == "a" * 10 * CHARACTERS_PER_TOKEN


@pytest.mark.parametrize(
    ("data", "message"),
    [(b" \r\n", "is empty"), ("café!".encode("cp1252"), "as UTF-8"), (b"plain\0\0", "as UTF-8")],
)
def test_what_is_not_text_is_refused(tmp_path, data, message):
    path = tmp_path / "text.txt"
    path.write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_corpus(path, 100)


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    for path in (tmp_path / "absent.txt", tmp_path):
        with pytest.raises(InputError, match="cannot read"):
            read_corpus(path, 100)
