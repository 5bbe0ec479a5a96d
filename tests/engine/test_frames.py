import pytest

from jaxinfer import InputError


class Frame:
    """Like a pandas frame, it iterates over its columns' names."""

    def __init__(self, *columns):
        self.columns = columns

    def __iter__(self):
        return iter(self.columns)


@pytest.mark.parametrize(
    ("method", "columns"),
    [("generate", ["Message"]), ("chat", ["Message"]), ("score", ["a", "b"]), ("logits", [0, 1]), ("stream", [0, 1])],
)
def test_the_names_of_a_frames_columns_are_no_prompts(tiny_llm, method, columns):
    with pytest.raises(InputError, match="pass one column"):
        getattr(tiny_llm, method)(Frame(*columns))
