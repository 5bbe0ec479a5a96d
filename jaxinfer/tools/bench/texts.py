"""The prompts of the rows that need real text. Prompt lookup should gain on the first and lose little on the second."""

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
