"""The faults of scripts/soak, and the job on two nodes that they strike. Each fault checks what it may lead to."""

import collections
import contextlib
import hashlib
import re
import shutil
import signal
import time
from pathlib import Path

import psutil

from tests.support.command import Started, node_environments, start_fork_server, wait_until
from tests.support.fork_server import ADDRESS

STEPS_BETWEEN = 8  # Faults. The ranks wait before the next one's step, so that the faults spread over the whole run.
HANG_S, SLOW_HANG_S = 6, 70  # The second is for a rank that is frozen while it waits for a save.
LAYOUTS = [(1, 1), (2, 1), (2, 2)]  # A node's ranks, and tp.


class Job:
    """The same command on two nodes. Its ranks are forks, or most of the soak's time would go to importing torch."""

    def __init__(self, soak, settings, faults):
        self.soak, self.settings, self.faults = soak, settings, faults
        # A fork server of its own, so that its processes can be told from those of the job that it meets.
        self.server = next(each for each in soak.servers if not soak.job or each is not soak.job.server)
        self.places = node_environments(2, soak.port_offset())
        self.nodes = [self.start_node(0), self.start_node(1)]

    def start_node(self, node):
        (scratch := Path(f"tmp-{node}").absolute()).mkdir(exist_ok=True)
        variables = self.places[node] | {"TMPDIR": str(scratch), "TEST_START": "soak", ADDRESS: self.server.address}
        self.soak.commands.append(started := Started(self.settings, variables, self.faults))
        return started

    @property
    def ended(self):
        return any(node.process.poll() is not None for node in self.nodes)

    @property
    def step(self):
        return int(re.findall(r"(?m)^step=(\d+) ", f"step=0 \n{self.nodes[0].output}")[-1])

    def processes(self):
        commands = [psutil.Process(node.process.pid) for node in self.nodes]
        return [*commands, *(child for node in self.nodes for child in node.descendants()), *self.server.descendants()]

    def ranks(self):
        found = []
        for process in sorted(self.server.descendants(), key=lambda process: process.pid):
            with contextlib.suppress(OSError):  # psutil would leave out a file that has been deleted.
                found += [process] * any(
                    ".heartbeat" in str(link.readlink()) for link in Path(f"/proc/{process.pid}/fd").iterdir()
                )
        return found

    def statuses(self):
        return {node.process.wait(900) for node in self.nodes}

    def expect(self, *allowed):
        assert self.statuses() <= set(allowed), "\n".join(node.output[-3000:] for node in self.nodes)
        return "".join(node.output for node in self.nodes)


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Soak(contextlib.AbstractContextManager):
    def __init__(self, settings, s3, chance, max_ranks):
        self.settings, self.s3, self.chance = settings, s3, chance
        self.layouts = [layout for layout in LAYOUTS if 2 * layout[0] <= max(max_ranks, 2)]
        self.checkpoints, self.commands, self.job, self.jobs = "disk/run/checkpoints", [], None, 0
        self.servers = [start_fork_server(Path(f"fork-{number}").absolute()) for number in range(2)]
        self.may_end = False  # Whether the last fault may make the job exit 1, so that the platform has to start it.

    def __exit__(self, *_):
        for number, command in enumerate(self.commands + self.servers):
            command.kill()
            Path(f"logs/{number}.log").write_text(command.output)

    def port_offset(self):
        self.jobs += 1
        return 2 * (self.jobs % 8)

    def new_job(self):
        ranks, tp = self.chance.choice(self.layouts)
        settings = [*self.settings, "run.dir=disk/run", f"checkpoint.dir={self.checkpoints}", "run.max_restarts=3"]
        settings += [f"data.path={self.s3.url}/data/train", f"data.val_path={self.s3.url}/data/val"]
        settings += [f"parallel.procs_per_node={ranks}", f"parallel.tp={tp}", f"run.hang_timeout_s={HANG_S}"]
        faults = {"record_samples": {"folder": "seen"}, "gated": {}, "on_its_own_host": {}, "short_read_ahead": {}}
        faults |= {"slow_steps": {"seconds": 0.05}, "slow_commit": {"seconds": 0.1}}
        return Job(self, [*settings, f"run.compile_timeout_s={SLOW_HANG_S}", "checkpoint.grace_s=120"], faults)

    def run_unbroken(self):
        Job(self, [*self.settings, "run.dir=unbroken", "checkpoint.every_steps=0"], None).expect(0)

    def reach(self, step):
        """Lets the run go on to a step, and starts the command again where it has ended."""
        Path("gate.new").write_text(str(step + STEPS_BETWEEN - 1))
        Path("gate.new").replace("gate")
        while True:
            self.job = self.job or self.new_job()
            wait_until(lambda: self.job.ended or self.job.step >= step, 600)
            if not self.job.ended:
                self.may_end = False
                return
            output = self.job.expect(*[1] * self.may_end)
            assert "cannot be saved" in output and "No space left" in output, output
            self.job, self.may_end = None, False

    def strike(self, name, step):
        self.reach(step)
        return FAULTS[name][0](self) or "done"

    def stop(self):
        self.job.nodes[0].process.terminate()
        self.job.expect(75, *[1] * self.may_end)
        self.job = None

    def move_to_s3(self):
        if self.job:
            self.reach(int(Path("gate").read_text()))
            self.stop()
        for path in Path(self.checkpoints).glob("step-*/*"):
            self.s3.put(f"run/{path.parent.name}/{path.name}", path.read_bytes())
        shutil.rmtree(self.checkpoints, ignore_errors=True)
        self.checkpoints = f"{self.s3.url}/run"

    def finish(self):
        Path("gate").write_text(str(10**9))
        if self.job and self.job.statuses() == {0}:
            return
        if self.job:
            self.job.expect(*[1] * self.may_end)
        self.new_job().expect(0)

    def tally(self):
        """Checks that no fault has shown a traceback, and counts what the faults have led to."""
        output = "".join(command.output for command in self.commands)
        assert "Traceback" not in output, output[output.index("Traceback") - 300 :][:4000]
        marks = {
            "restarts of a node": "Restarting from",
            "saves cut off": "was cut off",
            "failed saves": "was not saved",
        }
        marks["exits for want of a save"] = "cannot be saved"
        return collections.Counter({name: output.count(mark) for name, mark in marks.items()})

    def files(self):
        found = {
            str(path): path.is_file() and hashlib.sha256(path.read_bytes()).digest() for path in Path("disk").rglob("*")
        }
        return found | self.s3.etags()

    def wait_for_a_moment(self):
        """Waits a little, or for the middle of a save."""
        if self.chance.random() < 0.5:
            time.sleep(self.chance.uniform(0, 0.15))
            return "in mid-step"
        Path("committing").unlink(missing_ok=True)
        deadline = time.monotonic() + 3
        wait_until(lambda: Path("committing").exists() or time.monotonic() > deadline)
        return "in mid-save" if Path("committing").exists() else "between steps"


def kill_rank(soak):
    victim, moment = soak.chance.choice(soak.job.ranks()), soak.wait_for_a_moment()
    victim.kill()
    return moment


def kill_during_restart(soak):
    old = soak.job.ranks()
    soak.chance.choice(old).kill()
    wait_until(lambda: set(soak.job.ranks()) - set(old))
    new = soak.chance.choice(list(set(soak.job.ranks()) - set(old)))
    time.sleep(soak.chance.uniform(0, 1))
    send([new], signal.SIGKILL)


def replace_node(soak):
    node, moment = soak.chance.randrange(2), soak.wait_for_a_moment()
    soak.job.nodes[node].kill()
    time.sleep(soak.chance.uniform(0, 2))
    soak.job.nodes[node] = soak.job.start_node(node)
    return f"node {node}, {moment}"


def kill_job(soak):
    processes, moment = soak.job.processes(), soak.wait_for_a_moment()
    send(processes, signal.SIGKILL)
    soak.job.expect(-signal.SIGKILL)
    soak.job = None
    return moment


def stop(soak):
    number = soak.chance.choice([signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
    victim = soak.chance.choice([*(node.process for node in soak.job.nodes), *soak.job.ranks()])
    moment = soak.wait_for_a_moment()
    victim.send_signal(number)
    soak.job.expect(75)
    soak.job = None
    return f"{number.name}, {moment}"


def freeze_rank(soak):
    victim, moment = soak.chance.choice(soak.job.ranks()), soak.wait_for_a_moment()
    victim.suspend()
    return moment


def freeze_job(soak):
    """For longer than the hang timeout and the lease's expiry. With no other job about, it just goes on."""
    processes, moment = soak.job.processes(), soak.wait_for_a_moment()
    send(processes, signal.SIGSTOP)
    time.sleep(14)
    send(processes, signal.SIGCONT)
    return moment


def take_over(soak):
    """A second job takes the run from a frozen one, which thaws while that trains, or after it has left."""
    old, processes, moment = soak.job, soak.job.processes(), soak.wait_for_a_moment()
    send(processes, signal.SIGSTOP)
    soak.job = soak.new_job()
    wait_until(lambda: soak.job.ended or "Resuming from" in soak.job.nodes[0].output, 300)
    if successor_leaves := soak.chance.random() < 0.5:
        time.sleep(2)
        soak.stop()
    before = soak.files() if successor_leaves else None
    send(processes, signal.SIGCONT)
    assert "has taken over" in old.expect(1)
    assert not successor_leaves or soak.files() == before, "the thawed job has changed a file"
    return f"{moment}, thawed {'after' if successor_leaves else 'beside'} its successor"


def second_job(soak):
    assert "in use by another job" in soak.new_job().expect(1)


def fill_disk(soak):
    with contextlib.suppress(OSError), Path("disk/filler").open("wb", buffering=0) as filler:
        while filler.write(bytes(2**16)):
            pass
    time.sleep(soak.chance.uniform(1, 4))
    Path("disk/filler").unlink()
    soak.may_end = True


def s3_outage(soak, then=None):
    soak.s3.fails = lambda method, path: True
    if then:
        then()
    time.sleep(seconds := soak.chance.choice([2, 5, 10, 30]))
    soak.s3.fails = lambda method, path: False
    return f"{seconds} s"


def stop_in_s3_outage(soak):
    length = s3_outage(soak, soak.job.nodes[1].process.terminate)
    soak.job.expect(75)
    soak.job = None
    return length


def clean_temporary_folders(soak):
    for folder in Path().glob("tmp-*"):
        shutil.rmtree(folder, ignore_errors=True)
    return stop(soak) if soak.chance.random() < 0.5 else kill_rank(soak)


# Each with how often it comes in a round.
FAULTS = {
    "kill a rank": (kill_rank, 3),
    "kill a rank, and one of the restart": (kill_during_restart, 1),
    "replace a node": (replace_node, 2),
    "kill the job": (kill_job, 1),
    "stop": (stop, 3),
    "freeze a rank": (freeze_rank, 1),
    "freeze the job": (freeze_job, 1),
    "take over from a frozen job": (take_over, 1),
    "second job": (second_job, 1),
    "full disk": (fill_disk, 3),
    "S3 outage": (s3_outage, 3),
    "stop in an S3 outage": (stop_in_s3_outage, 1),
    "clean the temporary folders": (clean_temporary_folders, 1),
}
NEEDS_SMALL_DISK = {"full disk"}
