"""Scores a multiple-choice set: the model's answer is the choice that it finds likeliest, per character.

Each line of the file is like {"question": "What do bees make?", "choices": ["Honey", "Milk"], "answer": 0}.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from jaxinfer import LLM, InputError, JaxinferError


def read_questions(path: Path) -> list[dict[str, Any]]:
    try:
        data = path.read_bytes()
        lines = data.decode(json.detect_encoding(data)).replace("\r\n", "\n").split("\n")
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    questions = []
    for number, line in enumerate(lines, 1):
        try:
            match json.loads(line) if line.strip() else None:
                case None:
                    continue
                case {"question": str(), "choices": [*choices], "answer": int(answer)} as question:
                    if 0 <= answer < len(choices) and all(isinstance(choice, str) and choice for choice in choices):
                        questions.append(question)
                        continue
        except ValueError:
            pass
        raise InputError(f"line {number} of {path} needs a question, its choices, and the answer's index from 0")
    if not questions:
        raise InputError(f"{path} has no questions")
    return questions


def best_choices(llm: LLM, questions: list[dict[str, Any]]) -> list[int]:
    pairs = [(f"Question: {q['question']}\nAnswer:", f" {choice}") for q in questions for choice in q["choices"]]
    scores = llm.score(pairs)
    if failed := next((score for score in scores if score.error), None):
        raise InputError(failed.error)
    each, best = iter(scores), []
    for question in questions:
        per_character = [next(each).logprob / len(choice) for choice in question["choices"]]
        best.append(per_character.index(max(per_character)))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("questions", type=Path, help="a JSON Lines file")
    args = parser.parse_args()
    questions = read_questions(args.questions)
    with LLM(args.model) as llm:
        best = best_choices(llm, questions)
    right = sum(choice == question["answer"] for choice, question in zip(best, questions, strict=True))
    print(f"{right} of {len(questions)} right: {right / len(questions):.1%}")


if __name__ == "__main__":
    try:
        main()
    except (JaxinferError, OSError) as error:
        sys.exit(f"error: {error}")
