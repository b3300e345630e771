"""`prepare --out s3://...` on one host. The reference is a local `prepare` of the same inputs."""

import gzip
import itertools
import os
import shutil
import threading
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from entrypoint.cli import main
from tests.support.command import ROOT, Started, trainer
from tests.support.hub import serving_data_set
from tests.support.s3 import error
from tests.support.s3_outputs import assert_same_groups, assert_same_source, documents, json_lines, manifest_in
from trainer.prepare import chunks
from trainer.prepare.inputs import Input
from trainer.prepare.to_s3 import bundles, driver, parts

CHANGES = ("PutObject", "DeleteObject", "DeleteObjects", "CompleteMultipartUpload")


@pytest.fixture(autouse=True)
def _small_sizes(monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_CHARACTERS", 2000)
    monkeypatch.setattr(parts, "_PART_TOKENS", 3000)


@pytest.fixture
def out(s3):
    return f"{s3.url}/out"


def prepare(*arguments, out, status=0):
    assert main(["prepare", "--tokenizer=bytes", "--workers=1", *arguments, f"--out={out}"]) == status


def write_documents(name="a.jsonl", count=100):
    Path(name).write_bytes(json_lines(documents(count, name)))
    return name


def path_of(request):
    return request.environ["PATH_INFO"]


def spills_written(s3):
    return [path for method, path in s3.requests if method == "PUT" and "/.spills/" in path]


def stop_at(s3, text):
    """Refuses to write any key with this text in it."""
    s3.answers = lambda request: (
        error(400, "Planted") if request.name == "PutObject" and text in path_of(request) else None
    )


def let_go_on(s3):
    s3.answers = lambda request: None
    s3.requests.clear()


def report_of(printed, out):
    own_lines = ("All is tokenized", "File ", "Joined ")
    lines = (printed.out + printed.err).replace(out, "OUT").splitlines()
    return [line for line in lines if not line.startswith(own_lines)]


@pytest.mark.parametrize("workers", [1, 3])
def test_all_formats_give_the_tokens_and_the_report_of_a_local_output(s3, out, workers, capsys, monkeypatch):
    monkeypatch.setattr("trainer.prepare.to_s3.bundles._WANTED_SPILLS", 64)  # A spill then has two chunks.
    parquet.write_table(pyarrow.Table.from_pylist(list(documents(60, "table"))), "b.parquet")
    s3.put("in/a.jsonl.gz", gzip.compress(json_lines(documents(90, "packed"))))
    s3.put("in/b.parquet", Path("b.parquet").read_bytes())
    s3.put("in/c.csv", b"id,text\n1,first\n2,second\n")
    s3.put("in/d.jsonl", b"")
    s3.put("in/e.txt", b"A text file is one document, and no part may end inside it.\n" * 4000)
    shutil.copytree(ROOT / "tests/fixtures/mds/text", "shards")
    inputs = [f"{s3.url}/in", write_documents(count=200), "shards"]

    prepare(*inputs, out="on-disk")
    expected_report = report_of(capsys.readouterr(), "on-disk")
    prepare(*inputs, f"--workers={workers}", out=out)
    assert_same_source(out, "on-disk")
    assert len(manifest_in(out)["parts"]) > 3
    assert report_of(capsys.readouterr(), out) == expected_report


@pytest.mark.usefixtures("chat_tokenizer")
@pytest.mark.parametrize("split", [[], ["--split-by=lang"]])
def test_conversations_keep_their_masks(out, split, capsys):
    chats = [{"question": "Say it.", "answer": each["text"], "lang": each["lang"]} for each in documents(80)]
    chats.append({"question": "No answer, and so no source.", "answer": "", "lang": "vie"})
    Path("chat.jsonl").write_bytes(json_lines(chats))
    command = ["chat.jsonl", "--tokenizer=base", "--chat-template=turns.jinja", *split]
    prepare(*command, out="on-disk")
    expected_report = report_of(capsys.readouterr(), "on-disk")
    prepare(*command, "--workers=2", out=out)
    (assert_same_groups if split else assert_same_source)(out, "on-disk")
    assert report_of(capsys.readouterr(), out) == expected_report
    prepare(*command, out=out)


def test_worker_processes_read_the_hub(out):
    files = {f"train-{number}.jsonl": json_lines(documents(30, str(number))) for number in range(3)}
    with serving_data_set(files) as variables:
        for place in ("on-disk", out):
            trainer("prepare", "owner/corpus", "--tokenizer=bytes", "--workers=2", f"--out={place}", env=variables)
    assert_same_source(out, "on-disk")


@pytest.mark.parametrize("split", [[], ["--split-by=lang"]])
def test_a_broken_record_stops_the_work_and_skipping_it_continues(s3, out, split, capsys):
    lines = json_lines(documents(100)).splitlines(keepends=True)
    lines[70] = lines[95] = b"{broken\n"
    Path("a.jsonl").write_bytes(b"".join(lines))
    prepare("a.jsonl", *split, out=out, status=2)
    assert "a.jsonl, line 71: not valid JSON" in capsys.readouterr().err
    first_spills = spills_written(s3)
    s3.requests.clear()

    prepare("a.jsonl", "--skip-broken", *split, out=out)
    assert first_spills and set(first_spills).isdisjoint(spills_written(s3))
    assert f"skipped: 2. {out}/skipped-records.txt lists them all.\n  {Path.cwd()}/a.jsonl" in capsys.readouterr().err
    prepare("a.jsonl", "--skip-broken", *split, out="on-disk")
    (assert_same_groups if split else assert_same_source)(out, "on-disk")
    listed = s3.client.get_object(Bucket=s3.bucket, Key="out/skipped-records.txt")["Body"].read()
    assert listed == Path("on-disk/skipped-records.txt").read_bytes()


def test_an_error_in_a_worker_process_is_shown_as_it_is(out, capsys):
    inputs = [write_documents(f"{number}.jsonl") for number in range(6)]
    Path("3.jsonl").write_text("{broken\n")
    prepare(*inputs, "--workers=2", out=out, status=2)
    assert "3.jsonl, line 1: not valid JSON" in capsys.readouterr().err


@pytest.mark.parametrize("split", [[], ["--split-by=lang"]])
def test_no_state_on_the_way_looks_whole_and_each_continues_to_the_same_end(s3, out, split):
    """Copies the output before each change to it, which is what a kill at that moment would leave."""
    write_documents(count=40)
    prepare("a.jsonl", *split, out="on-disk")
    states = [{}]
    one_change = threading.Lock()

    def note_state(request):
        if request.name not in CHANGES or ".owner" in path_of(request) or ".rehearsal" in path_of(request):
            return None
        with one_change:
            key = path_of(request).removeprefix(f"/{s3.bucket}/out/")
            state = dict(states[-1])
            if request.name == "PutObject":
                state[key] = request.body
            else:
                state = {
                    name: body for name, body in state.items() if name != key and name.encode() not in request.body
                }
            if state != states[-1]:
                states.append(state)
        return None

    s3.answers = note_state
    prepare("a.jsonl", *split, out=out)
    let_go_on(s3)
    whole = states[-1]
    assert {f"out/{name}" for name in whole} == set(s3.keys())

    for state in states[1:]:
        for folder in {"", *(name[: name.index("/") + 1] for name in state if "/tokens-" in name)}:
            is_refused = f"{folder}.unfinished.json" in state and f"{folder}manifest.json" not in state
            assert is_refused or {name for name in whole if name.startswith(folder)} <= set(state)
    stride = 5 if split else 2
    for number, state in enumerate(states[-2:0:-stride]):
        for name, content in state.items():
            s3.put(f"{number}/{name}", content)
        s3.requests.clear()
        prepare("a.jsonl", *split, out=f"{s3.url}/{number}")
        written = {path.split("/", 3)[3] for method, path in s3.requests if method == "PUT"}
        assert not [name for name in written & set(state) if name.startswith(".spills") or name.endswith(".idx")]
        (assert_same_groups if split else assert_same_source)(f"{s3.url}/{number}", "on-disk")


def test_a_second_command_is_refused_and_a_killed_one_is_continued(s3, out):
    Path("a.jsonl").write_bytes(json_lines(documents(600, repeats=100)))
    command = ["prepare", "a.jsonl", "--tokenizer=bytes", "--workers=2"]
    arrived, may_go_on = threading.Event(), threading.Event()

    def hold_the_last_spill(request):
        if request.name == "PutObject" and path_of(request).endswith("-last"):
            arrived.set()
            may_go_on.wait()
            return error(500, "InternalError")
        return None

    s3.answers = hold_the_last_spill
    first = Started([*command, f"--out={out}"])
    try:
        first.wait_for(lambda: arrived.is_set() and any("/.spills/" in key for key in s3.etags()))
        assert "is in use by another job" in trainer(*command, f"--out={out}", status=1)
    finally:
        first.kill()
        may_go_on.set()
    let_go_on(s3)
    assert "Continuing" in trainer(*command, f"--out={out}")
    trainer(*command, "--out=on-disk")
    assert_same_source(out, "on-disk")


def test_a_command_that_has_lost_the_output_writes_no_manifest(s3, out, capsys):
    def take_over(request):
        if request.name == "PutObject" and path_of(request).endswith(".idx"):
            s3.put("out/.owner.json", b'{"token": "another"}')

    s3.answers = take_over
    prepare(write_documents(), out=out, status=1)
    assert "Another job has taken over" in capsys.readouterr().err
    assert "out/manifest.json" not in s3.etags()


@pytest.mark.parametrize("split", [[], ["--split-by=lang"]])
def test_a_finished_command_only_reads_and_another_is_refused(s3, out, split, capsys):
    prepare(write_documents(), *split, out=out)
    before = s3.etags()
    s3.deny("s3:PutObject", "s3:DeleteObject")
    prepare("a.jsonl", *split, out=out)
    let_go_on(s3)
    prepare(write_documents("b.jsonl"), out=out, status=2)
    prepare("b.jsonl", "--split-by=lang", out=out, status=2)
    assert capsys.readouterr().err.count("already holds") == 2
    assert s3.etags() == before


@pytest.mark.parametrize(
    "name", ["tokens.bin", "tokens-000000-0123456789abcdef.bin", "manifest.json", "tokenizer.json"]
)
def test_a_users_files_are_not_replaced(s3, out, name, capsys):
    s3.put(f"out/{name}", b"{}")
    prepare(write_documents(), out=out, status=2)
    assert f"already holds other token files ({name})" in capsys.readouterr().err
    assert s3.keys() == [f"out/{name}"]


def test_the_folders_of_groups_are_shared_with_no_other_command(s3, out, capsys):
    s3.put("out/tha/tokens.bin", b"mine")
    prepare(write_documents(), "--split-by=lang", out=out, status=2)
    assert "out/tha already holds other token files" in capsys.readouterr().err

    stop_at(s3, "manifest.json")
    prepare("a.jsonl", out=f"{s3.url}/second/tha", status=1)
    prepare("a.jsonl", "--split-by=lang", out=f"{s3.url}/second", status=2)
    assert "second/tha holds the unfinished work of another prepare" in capsys.readouterr().err
    prepare("a.jsonl", "--split-by=lang", out=f"{s3.url}/third", status=1)
    prepare("a.jsonl", out=f"{s3.url}/third/tha", status=2)
    assert "third/tha is a source of an unfinished --split-by" in capsys.readouterr().err


def test_after_a_file_is_mended_only_that_file_is_tokenized_again(s3, out, capsys):
    inputs = [write_documents("a.jsonl"), write_documents("b.jsonl")]
    stop_at(s3, "manifest.json")
    prepare(*inputs, out=out, status=1)
    spills_of_both = spills_written(s3)
    let_go_on(s3)
    write_documents("b.jsonl", count=90)
    prepare(*inputs, out=out)
    printed = capsys.readouterr()
    assert "has other inputs, options or rules" in printed.err and "1 of 2 files are tokenized" in printed.out
    assert len(spills_written(s3)) <= len(spills_of_both) / 2
    prepare(*inputs, out="on-disk")
    assert_same_source(out, "on-disk")


@pytest.mark.parametrize("first_flags", [["--split-by=lang"], ["--begin-token=none"], ["--text-key=lang"]])
def test_nothing_stays_of_unfinished_work_with_other_options(s3, out, first_flags):
    stop_at(s3, "tha/manifest.json" if "--split-by=lang" in first_flags else "manifest.json")
    prepare(write_documents(), *first_flags, out=out, status=1)
    let_go_on(s3)
    prepare("a.jsonl", out=out)
    prepare("a.jsonl", out="on-disk")
    assert_same_source(out, "on-disk")


def test_a_part_that_has_lost_its_ids_is_written_again(s3, out):
    stop_at(s3, "manifest.json")
    prepare(write_documents(), out=out, status=1)
    let_go_on(s3)
    s3.client.delete_object(Bucket=s3.bucket, Key=next(key for key in s3.keys() if key.endswith(".bin")))  # noqa: SIM118
    prepare("a.jsonl", out=out)
    prepare("a.jsonl", out="on-disk")
    assert_same_source(out, "on-disk")


@pytest.mark.parametrize("split", [[], ["--split-by=lang"]])
def test_the_joining_counts_its_pairs_and_goes_on_from_those_that_are_there(s3, out, split, capsys, monkeypatch):
    def joining_lines():
        return [line for line in capsys.readouterr().out.splitlines() if line.startswith("Joined")]

    monkeypatch.setattr(driver, "BOOKMARK_EVERY_S", -1)
    stop_at(s3, "manifest.json")
    prepare(write_documents(), *split, out=out, status=1)
    pairs = [key for key in s3.etags() if key.endswith(".bin")]
    expected = [f"Joined {done} of {len(pairs)} pairs of files." for done in range(1, len(pairs) + 1)]
    assert len(pairs) > 1 and joining_lines() == expected

    let_go_on(s3)
    s3.client.delete_object(Bucket=s3.bucket, Key=pairs[0])
    prepare("a.jsonl", *split, out=out)
    assert joining_lines() == expected[-1:]


def test_a_mistaken_command_does_not_discard_much_work(s3, out, capsys, monkeypatch):
    monkeypatch.setattr(driver, "_MOST_BYTES_DISCARDED", 1000)
    stop_at(s3, "manifest.json")
    prepare(write_documents(), out=out, status=1)
    let_go_on(s3)
    before = s3.etags()
    prepare(write_documents("trial.jsonl", count=3), out=out, status=2)
    assert "which this command would discard" in capsys.readouterr().err and s3.etags() == before


@pytest.mark.parametrize("name", ["tokens.bin", "manifest.json"])
def test_a_users_files_beside_unfinished_work_are_not_cleared_away(s3, out, name):
    stop_at(s3, "manifest.json")
    prepare(write_documents(), out=out, status=1)
    let_go_on(s3)
    s3.put(f"out/{name}", b"{}")
    prepare(write_documents("b.jsonl"), out=out, status=2)
    assert f"out/{name}" in s3.keys()  # noqa: SIM118


def test_removing_one_of_many_files_changes_few_bundles():
    files = [Input(f"s3://b/{number:05d}.jsonl", 10**7, "", open) for number in range(10_000)]

    def bundles_of(inputs):
        return {tuple(file.name for file in bundle) for bundle in bundles._neighbours(inputs, most_bytes=2**27)}

    before = bundles_of(files)
    assert len(before & bundles_of(files[:5] + files[6:])) > 0.97 * len(before)


def test_an_input_that_changes_during_the_work_is_refused(s3, out, capsys):
    inputs = [write_documents("a.jsonl"), write_documents("b.jsonl"), write_documents("c.jsonl")]
    s3.answers = lambda request: os.utime("c.jsonl", (1, 1)) if "/.spills/" in path_of(request) else None
    prepare(*inputs, out=out, status=2)
    assert "c.jsonl has changed or gone since the start" in capsys.readouterr().err


def test_a_file_with_the_listed_time_but_another_size_is_not_taken_for_the_input(s3, out, capsys):
    inputs = [write_documents("a.jsonl"), write_documents("b.jsonl"), write_documents("c.jsonl")]
    write_documents("shorter.jsonl", count=50)
    for name in ("c.jsonl", "shorter.jsonl"):
        os.utime(name, (1, 1))  # As in an image whose files all have one time.

    def swap_the_file(request):
        if request.name == "PutObject" and "/.spills/" in path_of(request):
            shutil.copy2("shorter.jsonl", "c.jsonl")

    s3.answers = swap_the_file
    prepare(*inputs, out=out, status=2)
    assert "c.jsonl has changed or gone since the start" in capsys.readouterr().err


def test_a_spill_that_has_vanished_is_missed_and_made_again(s3, out, capsys):
    def lose_one(request):
        return (200, "") if request.name == "PutObject" and path_of(request).endswith("00000001") else None

    s3.answers = lose_one
    prepare(write_documents(), out=out, status=1)
    assert f"lacks tokens of {Path.cwd()}/a.jsonl" in capsys.readouterr().err
    let_go_on(s3)
    prepare("a.jsonl", out=out)
    prepare("a.jsonl", out="on-disk")
    assert_same_source(out, "on-disk")


def test_only_its_own_unfinished_uploads_are_aborted(s3, out):
    others = [
        "out/beside/tokens-000000-0123456789abcdef.bin",
        "out/video.mp4",
        "outer/tokens-000000-0123456789abcdef.bin",
    ]
    for key in ["out/.spills/ab/00000000", "out/tokens-000000-0123456789abcdef.bin", *others]:
        s3.client.create_multipart_upload(Bucket=s3.bucket, Key=key)
    prepare(write_documents(), out=out)
    assert sorted(s3.uploads()) == others


def test_a_role_that_cannot_list_uploads_is_warned(s3, out, capsys):
    s3.deny("s3:ListBucketMultipartUploads")
    prepare(write_documents(), out=out)
    assert capsys.readouterr().err.count("Allow s3:ListBucketMultipartUploads") == 1


@pytest.mark.parametrize("right", ["s3:ListBucket", "s3:GetObject", "s3:PutObject", "s3:DeleteObject"])
def test_a_missing_right_is_named_before_the_start(s3, out, right, capsys):
    s3.deny(right)
    prepare(write_documents(), out=out, status=2)
    assert f"Allow {right} " in capsys.readouterr().err
    let_go_on(s3)
    assert not s3.keys()


@pytest.mark.parametrize(
    ("address", "cause"),
    [("s3://missing/out", "bucket missing does not exist"), ("s3:/one-slash", "s3://BUCKET/PREFIX")],
)
def test_a_wrong_address_is_refused(s3, address, cause, capsys):
    prepare(write_documents(), out=address, status=2)
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("command", [["export", "run"], ["extend-tokenizer", "a.txt", "--tokenizer=bytes"]])
def test_other_commands_still_refuse_s3(command, capsys):
    assert main([*command, "--out=s3://bucket/out"]) == 2
    assert "must be a folder" in capsys.readouterr().err


def test_inputs_with_no_text_leave_nothing(s3, out, capsys):
    Path("a.jsonl").write_text('{"text": ""}\n{broken\n')
    prepare("a.jsonl", "--skip-broken", out=out, status=2)
    assert f"Every record was skipped, the first at {Path.cwd()}/a.jsonl, line 2" in capsys.readouterr().err
    assert not s3.keys()


def test_a_field_with_too_many_values_is_refused_early(s3, out, capsys, monkeypatch):
    monkeypatch.setattr(driver, "MOST_GROUPS", 40)
    inputs = [f"{number}.jsonl" for number in range(9)]
    ids = itertools.count()
    for name in inputs:
        Path(name).write_bytes(json_lines({"text": "long " * 100, "id": next(ids)} for _ in range(20)))
    prepare(*inputs, "--split-by=id", out=out, status=2)
    assert "Name a field such as the language" in capsys.readouterr().err
    assert sum(key.endswith("-last") for key in s3.etags()) == 3


@pytest.mark.parametrize("split", [[], ["--split-by=lang"]])
def test_the_output_may_lie_inside_the_input(s3, split):
    s3.put("a.jsonl", json_lines(documents(50)))
    prepare(s3.url, *split, out="on-disk")
    for _ in range(2):
        prepare(s3.url, *split, out=f"{s3.url}/tokens/")
    (assert_same_groups if split else assert_same_source)(f"{s3.url}/tokens", "on-disk")
