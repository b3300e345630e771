"""Plays rank 0 of Llama 3.1 8B at tp 32 on 128, 512 and 2,048 ranks, against an S3 server on loopback.

python scripts/bench/scale.py [save resume prune read fetch history] [--ranks N ...] [--stock-planner]

The tiles, the index and the files that a rank touches have their real sizes. `read` needs all ranks' files, so its
model has one layer and 4,096 token ids. Run it in the neuron-like environment, for torch 2.9.
"""

import argparse
import contextlib
import hashlib
import json
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import s3_server
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from trainer.checkpoint.index import METADATA, dump_index
from trainer.checkpoint.manifest import MANIFEST, Manifest
from trainer.checkpoint.store import CheckpointStore, open_verified
from trainer.checkpoint.tensors import WEIGHT, StoredTensors, read_index, stored_name
from trainer.checkpoint.writer import TileWriter, write_file
from trainer.config.schema import Config, ModelConfig
from trainer.data.local_copies import make_local_copies
from trainer.job.optimizer_state import MOMENTS
from trainer.model.hf_config import resolve_shape
from trainer.model.partition import Partition, Tile
from trainer.model.shape import ModelShape
from trainer.storage.folder import open_folder
from trainer.storage.ranges import reading_among
from trainer.tools.export import export
from trainer.util import console

TP, KINDS, STEP = 32, (WEIGHT, *MOMENTS), "step-00000001"
STREAM_BYTES_PER_S = 2e6  # Far below S3's 90 MB/s, so that two cores can serve and take 64 streams.
LLAMA = resolve_shape(ModelConfig(config="llama3.1-8b"))
ONE_LAYER = replace(LLAMA, num_hidden_layers=1, vocab_size=4096)


def tiles_of(shape: ModelShape, rank: int, ranks: int, device: str) -> list[Tile]:
    """Returns a rank's tiles of the weights, as ZeRO-1 deals them out."""
    partition, tiles = Partition(shape, TP, rank % TP, rank % TP), []
    for parameter in shape.weights_by_parameter:
        rows, *columns = partition.local_shape(parameter)
        share = -(-rows * TP // ranks)
        tiles += partition.tiles(parameter, torch.zeros(share, *columns, device=device), rank // TP * share)
    return tiles


def saved_tiles(shape: ModelShape, rank: int, ranks: int, device: str) -> list[Tile]:
    own = [tile for tile in tiles_of(shape, rank, ranks, device) if tile.first_copy]
    return [replace(tile, name=stored_name(kind, tile.name)) for tile in own for kind in KINDS]


def stored_shapes(shape: ModelShape) -> dict[str, tuple[int, ...]]:
    return {stored_name(kind, name): size for kind in KINDS for name, size in shape.weight_shapes().items()}


class PlayedRank:
    """A rank's CpuGroup. The other ranks' reports arrive pickled, as they would over gloo."""

    def __init__(self, rank: int, others: list[bytes] | None = None) -> None:
        self.rank, self.others, self.seconds = rank, others, 0.0

    def collect(self, work: Callable[[], Any], combine: Callable[[list[Any]], Any]) -> None:
        self.report = work()
        if self.others is not None:
            self.seconds = timed(lambda: combine([self.report, *map(pickle.loads, self.others)]))


def write_share(shape: ModelShape, rank: int, ranks: int, folder: Path) -> tuple[str, Any, list[Any]]:
    TileWriter(stored_shapes(shape), group := PlayedRank(rank)).write(
        open_folder(folder), saved_tiles(shape, rank, ranks, "cpu")
    )
    return group.report


def pretend_share(rank: int, ranks: int) -> tuple[str, Any, list[Any]]:
    """Returns the report of a rank whose file nobody here reads."""
    entries, start = [], 0
    for tile in saved_tiles(LLAMA, rank, ranks, "meta"):
        entries.append((tile.name, tile.offsets, tuple(tile.values.shape), start, tile.values.nbytes + 1500))
        start += entries[-1][-1]
    return f"__{rank}_0.distcp", {"size": start, "sha256": ""}, entries


def timed(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


class Bench:
    def __init__(self, root: Path, dials: s3_server.Dials, stock_planner: bool) -> None:
        self.root, self.dials, self.stock_planner = root, dials, stock_planner
        self.local, self.remote = root / "run" / STEP, f"s3://bench/run/{STEP}"

    def requests(self, work: Callable[[], Any]) -> int:
        before = self.dials.requests.value
        work()
        return self.dials.requests.value - before

    def against_one_stream(self, size: int, work: Callable[[], Any]) -> str:
        self.dials.bytes_per_s.value = STREAM_BYTES_PER_S
        seconds = timed(work)
        self.dials.bytes_per_s.value = 0
        return f"{size / 1e6:,.0f} MB in {seconds:.1f} s, {size / seconds / STREAM_BYTES_PER_S:.1f}x one stream"

    def save(self, ranks: int) -> Iterator[str]:
        reports = [pretend_share(rank, ranks) for rank in range(ranks)]
        group = PlayedRank(0, [pickle.dumps(report) for report in reports[1:]])
        later, count = (
            [pickle.dumps((*report[:2], None)) for report in reports[1:]],
            sum(len(each[2]) for each in reports),
        )
        stock_s = self._plan_as_dcp_does(reports) if self.stock_planner else None
        del reports
        writer, tiles = TileWriter(stored_shapes(LLAMA), group), saved_tiles(LLAMA, 0, ranks, "cpu")
        size = writer.write(open_folder(self.local), tiles)[METADATA]["size"]
        first_s, group.others = group.seconds, later
        writer.write(open_folder(self.local), tiles)
        index = f"the index of {count:,} tiles ({size / 1e6:.0f} MB)"
        yield f"planning and writing {index} take {first_s:.2f} s, and {group.seconds:.2f} s in later saves"
        if stock_s:
            yield f"DCP's own planner takes {stock_s:.1f} s for each save: {stock_s / first_s:.0f}x as long"

    def _plan_as_dcp_does(self, reports: list[Any]) -> float:
        shapes, properties = stored_shapes(LLAMA), TensorProperties(torch.float32)

        def item(name: str, offsets: tuple[int, ...], sizes: tuple[int, ...], *_: int) -> WriteItem:
            data = TensorWriteData(
                ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)), properties, torch.Size(shapes[name])
            )
            return WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data)

        plans = [SavePlan([item(*entry) for entry in entries]) for _, _, entries in reports]
        return timed(lambda: dcp.DefaultSavePlanner(flatten_state_dict=False).create_global_plan(plans))

    def resume(self, ranks: int) -> Iterator[str]:
        # Rank 5 holds copies of rank 0's norms, and of rank 4's KV head.
        reports = [
            write_share(LLAMA, rank, ranks, self.local) if rank in (0, 4, 5) else pretend_share(rank, ranks)
            for rank in range(ranks)
        ]
        manifest = self._commit(LLAMA, reports)
        del reports
        folder, reading, indices = open_folder(self.remote), reading_among(ranks), []
        index_s = timed(lambda: indices.append(read_index(folder)))

        def load(rank: int) -> None:
            manifest.verify_contents(folder, [f"__{rank}_0.distcp"], reading)
            for kind in KINDS:
                StoredTensors(folder, indices[0], reading).of_kind(kind).fill(tiles_of(LLAMA, rank, ranks, "cpu"))

        counts = {rank: self.requests(lambda rank=rank: load(rank)) for rank in (0, 5)}
        yield f"verifying and loading take rank 0 {counts[0]} requests, and rank 5 {counts[5]}"
        yield f"rank 0 reads the index in {index_s:.1f} s, and sends {len(pickle.dumps(indices[0])) / 1e6:.0f} MB of it"

    def prune(self, ranks: int) -> Iterator[str]:
        for name in (MANIFEST, *(f"__{rank}_0.distcp" for rank in range(ranks))):
            open_folder(self.local).write(name, b"x", durable=False)
        store, counts = CheckpointStore(open_folder("s3://bench/run")), []
        self.dials.bytes_per_s.value = 90e6
        seconds = timed(lambda: counts.append(self.requests(lambda: store.remove(1))))
        self.dials.bytes_per_s.value = 0
        yield f"removing a checkpoint takes {counts[0]:,} requests and {seconds:.1f} s"

    def read(self, ranks: int) -> Iterator[str]:
        manifest = self._commit(ONE_LAYER, [write_share(ONE_LAYER, rank, ranks, self.local) for rank in range(ranks)])
        size, opened = sum(record["size"] for record in manifest.files.values()), []
        yield "verifying: " + self.against_one_stream(
            size, lambda: opened.append(open_verified(open_folder(self.remote)))
        )
        weights = 4 * ONE_LAYER.parameter_count
        yield "exporting: " + self.against_one_stream(weights, lambda: export(opened[0], self.root / "export"))

    def fetch(self) -> Iterator[str]:
        for name, sizes in {"one file": [2**30], "1,000 files": [2**20] * 1000}.items():
            for number, size in enumerate(sizes):
                open_folder(self.root / str(len(sizes))).write(f"{number}.bin", bytes(size), durable=False)
            copying = {"data.fetch": "copy", "data.cache": str(self.root / "cache")}
            config = Config().updated({"data.path": [f"s3://bench/{len(sizes)}"], **copying})
            yield f"{name}: " + self.against_one_stream(sum(sizes), lambda config=config: make_local_copies(config))

    def history(self) -> Iterator[str]:
        run, steps = self.root / "run", 10**6
        train = ["--config=tiny", f"run.dir={run}", "checkpoint.every_steps=0"]
        measure([*train, "train.max_steps=2"])
        short = [measure(["status", str(run)]), measure([*train, "train.max_steps=3"])]
        last = (run / "checkpoints/step-00000003").rename(run / f"checkpoints/step-{steps:08d}")
        record = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])
        content = "".join(json.dumps(record | {"step": step}) + "\n" for step in range(1, steps + 1)).encode()
        for folder in (run, last):
            (folder / "metrics.jsonl").write_bytes(content)
        manifest = Manifest.read(open_folder(last))
        manifest.files["metrics.jsonl"] = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        replace(manifest, step=steps).write(open_folder(last))
        long = [measure(["status", str(run)]), measure([*train, f"train.max_steps={steps + 1}"])]
        for name, (short_s, short_mb), (long_s, long_mb) in zip(("status", "a start"), short, long, strict=True):
            times, sizes = f"{long_s:.2f} s, {long_s / short_s:.2f}x", f"{long_mb:.0f} MB, {long_mb / short_mb:.2f}x"
            yield f"{name} after a million steps: {times} a short run's time; {sizes} its memory"

    def _commit(self, shape: ModelShape, reports: list[Any]) -> Manifest:
        folder, files = open_folder(self.local), {name: record for name, record, _ in reports}
        index = dump_index({name: entries for name, _, entries in reports}, stored_shapes(shape), "")
        files[METADATA] = write_file(folder, METADATA, [index])
        (manifest := Manifest(1, 0, 0, 1, False, shape.to_hf(), {"data.seq_len": 8192}, {}, files)).write(folder)
        return manifest


def measure(arguments: list[str]) -> tuple[float, float]:
    """Runs the command. Returns its seconds, and the peak megabytes of its largest process."""
    began, peak = time.perf_counter(), 0
    command = psutil.Popen(
        [sys.executable, "-P", "-m", "entrypoint", *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while command.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, *(process.memory_info().rss for process in (command, *command.children(recursive=True))))
        time.sleep(0.02)
    assert command.returncode == 0, arguments
    return time.perf_counter() - began, peak / 1e6


def main() -> None:
    by_ranks, once = ["save", "resume", "prune", "read"], ["fetch", "history"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=by_ranks + once, metavar="PART")
    parser.add_argument("--ranks", nargs="+", type=int, default=[128, 512, 2048])
    parser.add_argument("--stock-planner", action="store_true", help="also time DCP's own planner, for minutes")
    options = parser.parse_args()
    console.set_muted(True)
    print(f"torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch, s3_server.serving(root := Path(scratch, "bucket")) as dials:
        bench = Bench(root, dials, options.stock_planner)
        for part in options.parts:
            for arguments in [[ranks] for ranks in options.ranks] if part in by_ranks else [[]]:
                for line in getattr(bench, part)(*arguments):
                    print(f"{part}{''.join(f', {ranks:,} ranks' for ranks in arguments)}: {line}", flush=True)
                shutil.rmtree(root)


if __name__ == "__main__":
    main()
