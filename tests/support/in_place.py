"""A mix of text and examples, on a disk and in a bucket."""

from pathlib import Path

from tests.support.documents import END, MARKS, some_documents, write_documents
from tests.support.examples import some_examples, write_examples

SOURCES = {"data.path": ["text", "examples"], "data.val_path": ["held-out-text", "held-out-examples"]}


def write_mix(folder="mix"):
    """Each source has several files, so that some samples span two."""
    for name, count in (("text", 60), ("held-out-text", 8)):
        Path(folder, name).mkdir(parents=True)
        for part in range(3):
            documents = [[*document, END] for document in some_documents(count, seed=count + part, longest=12)]
            write_documents(Path(folder, name, f"part-{part}"), documents)
    for name, count in (("examples", 50), ("held-out-examples", 9)):
        Path(folder, name).mkdir()
        for part in range(2):
            write_examples(Path(folder, name, f"part-{part}"), some_examples(count, seed=count + part))


def mix_at(place):
    """Returns the settings for the mix in a folder or at an S3 address. The sources' names stay the same."""
    paths = [f"{key}=[{','.join(f'{place}/{name}' for name in names)}]" for key, names in SOURCES.items()]
    names = ["data.names=[text,examples]", "data.val_names=[other-text,other-examples]"]
    return [*paths, *names, "data.weights=[1,1]", "data.document_mask=true", *MARKS]


def upload(folder, put):
    """`put` takes a key and its content. The keys begin with the folder's name."""
    for path in Path(folder).rglob("*"):
        if path.is_file():
            put(str(path), path.read_bytes())
