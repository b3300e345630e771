"""How long a save stalls training, against a plain copy of the state, and how much of the state one rank holds.

python scripts/bench/saving.py [RANKS]
"""

import os
import resource
import statistics
import sys
import time

import probed

MODEL = "{vocab_size: 32000, hidden_size: 1024, intermediate_size: 2816, num_hidden_layers: 7, num_attention_heads: 8}"
SETTINGS = [f"model.overrides={MODEL}", "data.seq_len=16", "train.global_batch_size=4", "train.micro_batch_size=1"]
SETTINGS += ["train.max_steps=7", "checkpoint.every_steps=1", "checkpoint.keep=1", "parallel.device=cpu"]


def measure() -> None:
    import torch.distributed as dist

    from trainer.loop.checkpointer import Checkpointer

    save, finish = Checkpointer.save, Checkpointer.finish
    stalls, copies = [], []

    def timed_save(self: Checkpointer) -> None:
        # A real run saves minutes apart, so the last save has long finished.
        self.saver.wait()
        state = [tensor for shard in self.backend.shards() for tensor in shard.tensors.values()]
        dist.barrier()
        started = time.perf_counter()
        copy = [tensor.detach().clone() for tensor in state]
        copies.append(time.perf_counter() - started)
        del copy
        dist.barrier()
        started = time.perf_counter()
        save(self)
        stalls.append(time.perf_counter() - started)

    def report(self: Checkpointer) -> None:
        finish(self)
        whole = 12 * self.saver.job.shape.parameter_count
        held = sum(tile.values.nbytes for tile in self.backend.snapshot())
        ratio = statistics.median(stall / copy for stall, copy in zip(stalls[1:], copies[1:], strict=True))
        print(
            f"rank {os.environ['RANK']}: stall {statistics.median(stalls[1:]):.3f} s, {ratio:.2f} x a plain copy; "
            f"it copies {held / whole:.1%} of the {whole / 1e9:.2f} GB state; "
            f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB"
        )

    Checkpointer.save, Checkpointer.finish = timed_save, report
    probed.run_rank()


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        measure()
    ranks = f"parallel.procs_per_node={sys.argv[1] if sys.argv[1:] else 2}"
    sys.exit(probed.launch([__file__], ["--config=tiny", *SETTINGS, ranks]))
