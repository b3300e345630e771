"""What a file's name says about its format."""

from trainer.prepare.files.indexed_folders import is_mds_shard

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
}
# Text that is data in a tree of documents or code, but that only accompanies the records of a data set.
SOURCE_SUFFIXES = frozenset(
    ".md .rst .html .tex .bib .cff .py .ipynb .sh .r .js .yaml .yml .toml .cfg .ini .lock .log".split()  # noqa: SIM905
)


def suffix_of(path: str) -> str:
    """Returns the suffix before that of any compression, such as .jsonl for a.JSONL.gz."""
    stem, dot, ending = _unpacked_name(path).rpartition(".")
    return dot + ending.lower() if stem else ""


def stem_of(path: str) -> str:
    """Returns the file's name without its compression, and without a suffix of records or .txt."""
    name = _unpacked_name(path)
    suffix = suffix_of(name)
    return name[: -len(suffix)] if suffix in _FORMAT_OF_SUFFIX or suffix == ".txt" else name


def _unpacked_name(path: str) -> str:
    name = path.rpartition("/")[2]
    while name.lower().endswith(COMPRESSION_SUFFIXES):
        name = name.rpartition(".")[0]
    return name


def is_format_name(name: str) -> bool:
    return f".{name.lower()}" in _FORMAT_OF_SUFFIX


def format_of(path: str) -> str:
    if is_mds_shard(path):
        return "mds"
    return _FORMAT_OF_SUFFIX.get(suffix_of(path), "text")
