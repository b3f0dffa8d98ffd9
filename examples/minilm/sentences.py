"""The text on which the int8 model is compared with the float one."""

from collections.abc import Iterator

from transformers import AutoTokenizer

SENTENCES = [
    "The train to the coast leaves at a quarter past nine.",
    "How do I reset my password?",
    "Simmer the lentils for twenty minutes, then stir in the spinach and a little lemon juice.",
    "Quarterly revenue rose 4.2%, though margins narrowed.",
    "thanks!",
    "The compiler reported an undefined reference while linking the shared library.",
    "She had never seen snow before that winter, and she stood at the window until it grew dark.",
    "Take one tablet twice a day with food. Stop, and ask a doctor, if a rash appears.",
]


def tokenized() -> Iterator[dict[str, list[int]]]:
    """Each sentence at its own length."""
    tokenizer = AutoTokenizer.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", revision="1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
    )
    for sentence in SENTENCES:
        yield dict(tokenizer(sentence, return_token_type_ids=False))
