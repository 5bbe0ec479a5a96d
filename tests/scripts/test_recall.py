import json
import sys

import pytest

from jaxinfer import Tokenizer
from tests.tiny_models import write_folder

FILLER = "word " * 1000


@pytest.fixture
def recall(script):
    return script("recall")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("recall") / "model", max_position_embeddings=1024)


def test_facts_are_spread_evenly_through_a_document_of_the_length_asked(recall, folder):
    facts, tokenizer = recall.make_facts(20, seed=0), Tokenizer.load(folder)
    document = recall.make_document(FILLER, facts, tokenizer, 4000)
    assert len(tokenizer.encode(document)) == pytest.approx(4000, abs=20)
    assert len({fact.name for fact in facts}) == len({fact.code for fact in facts}) == 20
    places = [document.index(fact.sentence) / len(document) for fact in facts]
    assert places == pytest.approx([(index + 0.5) / 20 for index in range(20)], abs=0.01)


@pytest.mark.parametrize(
    ("answer", "right"), [("It is 1234.", True), ("12345", False), ("99, 1234", False), ("", False)]
)
def test_only_the_right_number_counts(recall, answer, right):
    assert recall.Fact("Rosa", "1234").recalled_in(answer) == right


def test_questions_reuse_the_documents_cache(recall, folder, tmp_path, monkeypatch, capsys):
    (tmp_path / "text.txt").write_text(FILLER)
    flags = "--tokens", "300", "--facts", "3", "--kv-cache", "q4"
    monkeypatch.setattr(sys, "argv", ["recall.py", str(folder), str(tmp_path / "text.txt"), *flags])
    recall.main()
    figures = json.loads(capsys.readouterr().out)["settings"]["q4"]
    assert (len(figures["answers"]), figures["recalled"]) == (3, 0)  # random weights know nothing
    assert 256 <= figures["cached_tokens"] < figures["prompt_tokens"]
