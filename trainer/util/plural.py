"""Counts for messages, with their nouns in the right number."""


def count_of(count: int, noun: str, plural: str | None = None) -> str:
    """Returns "1 file" or "1,200 files". `plural` is for words that need more than an s."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {plural or noun + 's'}"
