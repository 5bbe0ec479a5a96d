"""Holds the pre-tokenizers to llama.cpp's.

vectors FOLDER   encodes the test vectors in llama.cpp's models/ folder with their full vocabularies
record FILE      saves how llama.cpp (the bench extra) cuts some texts under each name, for the tests
excerpt FILE     prints the part of a Gemma 4 vocabulary that its vectors and chat markup need, for the tests
"""

import argparse
import json
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf

from jaxinfer import Tokenizer, UnsupportedError
from jaxinfer.sources.gguf_header import read_header
from jaxinfer.text.tokenizer.bpe import BYTE_OF_SYMBOL
from jaxinfer.text.tokenizer.splittings import SPLITTINGS
from jaxinfer.text.tokenizer.vocabulary import SPACE

# Chosen to tell the patterns apart. They avoid what llama.cpp only approximates, such as case outside ASCII.
WORDS = ["It's Tom'S we'LL i'd", "camelCase HTTPGet", "I'm OK't'x o'malley", "caf\u00e9 cafe\u0301s"]
NUMBERS = ["a  1 \t2", " 1234567 a12b", "3.14159,00%", "x\u00b2\u0663\u0664"]
SPACES = ["a  b   \n\n  c  ", "\ta\t\tb\r\n\r\n", " \n \n x", "a.\n\n/b;\n", "a\u00a0b\u3000 c"]
SYMBOLS = ["f(x)=`y`+$z|~", "--> #if .net _a", "[a](b), c!?", "\u201cq\u201d\u2026 \u20ac5", "a\U0001f680 \u2705b"]
SCRIPTS = [
    " \u043c\u0438\u0440",
    "\u0928\u092e\u094d\u0964a",
    "a\u4e2d\u6587\uff0c\u3067\u3002",
    " \ud55c\uae00b\u30ab",
]
TEXTS = WORDS + NUMBERS + SPACES + SYMBOLS + SCRIPTS
SEPARATOR = "\n__ggml_vocab_test__\n"
WHOLE_WORD = "zq"  # a token that no merge leads to
SYMBOL_OF_BYTE = {byte: symbol for symbol, byte in BYTE_OF_SYMBOL.items()}


def read_texts(inputs: Path) -> list[str]:
    return inputs.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)  # Gemma 4's file lacks the last one


def check_vectors(folder: Path) -> bool:
    passed = []
    for inputs in sorted(folder.glob("ggml-vocab-*.gguf.inp")):
        try:
            tokenizer = Tokenizer.load(inputs.with_suffix(""))
        except UnsupportedError as error:
            print(error)
            passed += [] if "tokenizer of the kind" in str(error) else [False]  # BERT's is no BPE
            continue
        texts = read_texts(inputs)
        expected = [list(map(int, line.split())) for line in inputs.with_suffix(".out").read_text().splitlines()]
        wrong = [
            text for text, ids in zip(texts, expected, strict=True) if tokenizer.encode(text, add_bos=False) != ids
        ]
        print(f"{inputs.stem}: {len(texts) - len(wrong)} of {len(texts)}", *(f"\n  {text!a:.100}" for text in wrong))
        passed.append(not wrong)
    return bool(passed) and all(passed)


def write_revealing_vocabulary(path: Path, name: str) -> None:
    """Any stretch of a text merges into one token, so the tokens that come out are the pre-tokenizer's pieces."""
    spelt = ["".join(SYMBOL_OF_BYTE[byte] for byte in text.encode()) for text in TEXTS]
    stretches = sorted({text[a:b] for text in spelt for b in range(len(text) + 1) for a in range(b - 1)})
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list([*BYTE_OF_SYMBOL, *stretches, WHOLE_WORD])
    writer.add_token_merges([f"{each[:cut]} {each[cut:]}" for each in stretches for cut in range(1, len(each))])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def peer_behaviour(path: Path) -> dict[str, Any]:
    sys.path.append(str(Path(__file__).resolve().parents[1] / "bench"))
    from peer import PeerModel, lc

    with closing(PeerModel(path, vocab_only=True)) as model:

        def piece(token: int) -> str:
            symbols = lc.llama_vocab_get_text(model.vocab, token).decode()
            return bytes(BYTE_OF_SYMBOL[symbol] for symbol in symbols).decode()

        return {
            "ignore_merges": len(model.encode(WHOLE_WORD)) == 1,
            "add_bos": lc.llama_vocab_get_add_bos(model.vocab),
            "pieces": [[piece(token) for token in model.encode(text)] for text in TEXTS],
        }


def record(output: Path) -> None:
    """One line for each group of names that behave alike."""
    groups: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in SPLITTINGS:
            write_revealing_vocabulary(path := Path(folder, "vocabulary.gguf"), name)
            groups.setdefault(json.dumps(peer_behaviour(path)), []).append(name)
    output.write_text("".join(json.dumps({"names": names} | json.loads(seen)) + "\n" for seen, names in groups.items()))


def excerpt(path: Path) -> dict[str, Any]:
    """Every token and merge that could apply to the vectors' texts, so that those encode as in the whole vocabulary."""
    metadata = read_header(path).metadata
    tokens, types, merges = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type", "merges"))
    text = "\0".join([*read_texts(Path(f"{path}.inp")), "thought call model"]).replace(" ", SPACE)
    ids = [index for index, token in enumerate(tokens) if types[index] != 1 or token in text or token == "</s>"]
    return {
        "ids": ids,
        "tokens": [tokens[index] for index in ids],
        "token_type": [types[index] for index in ids],
        "merges": [merge for merge in merges if merge.replace(" ", "") in text],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["vectors", "record", "excerpt"])
    parser.add_argument("path", type=Path)
    args = parser.parse_args()
    if args.action == "record":
        record(args.path)
    elif args.action == "excerpt":
        print(json.dumps(excerpt(args.path)))
    elif not check_vectors(args.path):
        sys.exit(f"the vectors in {args.path} are missing or not all met")


if __name__ == "__main__":
    main()
