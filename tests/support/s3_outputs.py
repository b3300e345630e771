"""Compares what `prepare` has written to S3 with what it writes to a disk."""

import json
from pathlib import Path

from trainer.formats.megatron import TokenFile
from trainer.storage.folder import open_folder


def json_lines(records):
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


def documents(count, label="", repeats=1):
    """Every 50th is empty, and every seventh spells a special token."""
    for number in range(count):
        spelled = " <|end_of_text|> and on" if number % 7 == 3 else ""
        text = f"{label} ข้อ {number}{spelled}." * (number % 5 + 1) * repeats
        yield {"text": "" if number % 50 == 49 else text, "lang": ["eng", "tha", "zh/Hant"][number**2 % 5 % 3]}


def manifest_in(url):
    return json.loads(open_folder(url).read("manifest.json"))


def stream_of(url):
    """Returns the bytes of a source's ids and of its mask, and the length of each document."""
    folder = open_folder(url)
    names = folder.files()
    ids, mask, lengths = b"", b"", []
    for prefix in sorted(name.removesuffix(".bin") for name in names if name.endswith(".bin")):
        ids += folder.read(f"{prefix}.bin")
        mask += folder.read(f"{prefix}.mask") or b""
        lengths += TokenFile(folder, prefix).examples()[1].tolist()
    return ids, mask, lengths


def assert_same_source(url, local):
    is_same = stream_of(url) == stream_of(local)  # pytest would take minutes to show the difference.
    assert is_same
    manifest, expected = manifest_in(url), manifest_in(local)
    parts = manifest.pop("parts")
    assert manifest == expected | {"format_version": 3}
    assert all(parts.values()) and sum(parts.values()) == expected["tokens"]

    others = {path.name: path.read_bytes() for path in Path(local).iterdir() if path.stem not in ("tokens", "manifest")}
    suffixes = [path.suffix for path in Path(local).glob("tokens.*")]
    folder = open_folder(url)
    pairs = {prefix + suffix for prefix in parts for suffix in suffixes}
    assert set(folder.files(recursive=True)) == {"manifest.json", *others, *pairs}
    assert {name: folder.read(name) for name in others} == others


def assert_same_groups(url, local):
    folder = open_folder(url)
    groups = sorted(path.name for path in Path(local).iterdir() if path.is_dir())
    assert sorted(folder.folders()) == groups == json.loads(folder.read(".groups.json"))["groups"]
    assert set(folder.files()) == {path.name for path in Path(local).iterdir() if path.is_file()}
    for group in groups:
        assert_same_source(f"{url}/{group}", f"{local}/{group}")
