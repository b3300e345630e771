"""Ray mode: a TorchTrainer with one worker on each node, started again when a node is lost."""

import logging
import os
import socket
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer

from entrypoint.host import devices
from entrypoint.launch.ray import USUAL_PRIORITY, cluster, worker
from entrypoint.launch.ray.cluster import Allotment
from entrypoint.launch.ray.switchboard import NodeEnding, Switchboard
from entrypoint.launch.restarts import RestartPolicy, replacement_wait_s
from entrypoint.launch.stopping import StopRequest
from entrypoint.launch.tuning import TuneOptions
from entrypoint.platforms.base import Platform, usual_grace_s
from entrypoint.resolve import in_ray_cluster
from trainer.config.schema import Config
from trainer.distributed.control import Outcome
from trainer.errors import Status, TrainerError
from trainer.job.deadline import CONTINUE_LATER, DEADLINE_IS_NEAR
from trainer.runs.standby import Standby
from trainer.storage.folder import open_folder
from trainer.util import console
from trainer.util.background import in_background

_DRAIN_S = 10  # Time for a node that has asked for a save to leave the cluster, so that it is not chosen again.
_SILENCE_S = 300  # For this long, the driver's own node of the cluster may fail to answer.
_BY_HAND_PATIENCE_S = 30
_RAYS_STOP_WAIT_S = 3  # The default of RAY_JOB_STOP_WAIT_TIME_S.
_WORST_FIRST = [Status.BAD_INPUT, Status.FAILED, Status.STOPPED, Status.DONE]


def run(
    config: Config,
    platform: Platform,
    stop: StopRequest,
    *,
    tuning: TuneOptions | None,
    later_runs: Sequence[Config] = (),
) -> Status:
    """Returns DONE or STOPPED, or raises the cause of a failure."""
    local = None if in_ray_cluster(os.environ) else devices.detect(config.parallel, os.environ)
    patience_s = _first_patience_s(config, is_local=local is not None)
    policy = RestartPolicy(config.run.max_restarts)
    with (
        cluster.connected(local, config.parallel.procs_per_node or config.parallel.tp),
        # A node that leaves makes the ranks save and give the lease back, and the job then waits for its replacement.
        Standby(open_folder(config.checkpoint.dir), lambda: policy.attempts.job_id, outlasts_release=True),
    ):
        stop.listen()  # Ray has installed handlers of its own.
        has_fitted = False
        while True:
            allotment = cluster.allot(config.parallel, patience_s, stop, has_fitted=has_fitted)
            if allotment is None:
                return Status.STOPPED
            has_fitted = True
            patience_s = replacement_wait_s(config)
            config = _pinned(config, allotment)
            try:
                endings = _fit(config, platform, allotment, stop, policy, tuning, later_runs)
            except TrainingFailedError as error:
                _count_lost_node(error, policy, stop)
                stop.sleep(policy.pause_s)
                continue

            outcomes = [ending.outcome for ending in endings]
            worst = min(outcomes, key=lambda outcome: _WORST_FIRST.index(outcome.status))
            # A node that leaves between attempts can fail the others, and that is no fault of the job.
            is_settled = worst.status in (Status.DONE, Status.BAD_INPUT)
            if stop or is_settled or not any(ending.draining for ending in endings):
                worst.raise_if_failed()
                return Status(worst.status)
            console.say("A node is leaving. The run resumes from its checkpoint when the cluster is whole again.")
            policy.count_attempt()
            stop.sleep(_DRAIN_S)


def _first_patience_s(config: Config, is_local: bool) -> float:
    """Returns how long the first start waits for nodes.

    Pods join at their own pace. A cluster that someone has started by hand is as large as it will get.
    """
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return config.parallel.join_timeout_s
    if is_local:
        return 0
    return min(config.parallel.join_timeout_s, _BY_HAND_PATIENCE_S)


def _count_lost_node(error: TrainingFailedError, policy: RestartPolicy, stop: StopRequest) -> None:
    """Announces a restart, or raises an error if the job gives up."""
    one_line = " ".join(str(error).split())
    outcome = Outcome(Status.FAILED, f"A Ray worker or node was lost: {one_line[:600]}", retry=True)
    final = policy.after_failure(outcome, stopping=bool(stop))
    if final:
        raise TrainerError(final.message) from error


def _pinned(config: Config, allotment: Allotment) -> Config:
    """Writes the allotment into the config, so that a restart does not shrink to what is left of the cluster."""
    return config.updated(
        {
            "parallel.device": allotment.device,
            "parallel.nodes": allotment.nodes,
            "parallel.procs_per_node": allotment.procs_per_node,
            "checkpoint.grace_s": config.checkpoint.grace_s or _grace_s(),
        }
    )


def _grace_s() -> float | None:
    """Returns the time that a stopped job has for its save."""
    default_s = _RAYS_STOP_WAIT_S if in_ray_cluster(os.environ) else 0
    stop_wait_s = float(os.environ.get("RAY_JOB_STOP_WAIT_TIME_S", default_s))
    return stop_wait_s or usual_grace_s(os.environ)


def _fit(
    config: Config,
    platform: Platform,
    allotment: Allotment,
    stop: StopRequest,
    policy: RestartPolicy,
    tuning: TuneOptions | None,
    later_runs: Sequence[Config],
) -> list[NodeEnding]:
    """Has Ray Train run one worker on each node, until all have ended or one is lost."""
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    runtime_env = {"env_vars": USUAL_PRIORITY}  # For the switchboard too, since busy ranks must not delay a stop.
    actor: Any = Switchboard
    switchboard = actor.options(label_selector=here, runtime_env=runtime_env).remote()
    assignment = worker.Assignment(
        config=config,
        driver_host=socket.gethostname(),
        driver_platform=platform,
        switchboard=switchboard,
        attempts=policy.attempts,
        tuning=tuning,
        later_runs=[_pinned(later, allotment) for later in later_runs],
    )
    scaling = ScalingConfig(
        num_workers=allotment.nodes,
        use_gpu=allotment.device == "cuda",
        resources_per_worker=allotment.resources_per_node,
        placement_strategy="STRICT_SPREAD",
        label_selector={"ray.io/node-id": f"!{allotment.excluded_head}"} if allotment.excluded_head else None,
    )
    # Ray keeps no checkpoint and retries nothing: its newest one can lag, and it would retry a bad config for ever.
    failures = FailureConfig(max_failures=0, controller_failure_limit=2, max_preemption_failures=0)
    with tempfile.TemporaryDirectory(prefix="ray-train-", ignore_cleanup_errors=True) as scratch:
        trainer = TorchTrainer(
            worker.run_node,
            train_loop_config=vars(assignment),
            torch_config=worker.NodeConfig(),
            scaling_config=scaling,
            run_config=RunConfig(storage_path=scratch, failure_config=failures, worker_runtime_env=runtime_env),
        )
        fitting = in_background(trainer.fit)  # Off the main thread, where it would take over SIGINT.
        _watch(fitting, switchboard, stop, policy)
    if not fitting.done():  # Ray ends the workers once this driver has left.
        console.say(f"Stopped before Ray had started the workers. {CONTINUE_LATER}")
        return [NodeEnding(Outcome(Status.STOPPED), draining=False)]
    endings = ray.get(switchboard.endings.remote(), timeout=_SILENCE_S)
    ray.kill(switchboard)
    if len(endings) < allotment.nodes:  # A node that goes after its report has lost nothing.
        fitting.result()
    return endings


def _watch(fitting: Future[Any], switchboard: Any, stop: StopRequest, policy: RestartPolicy) -> None:
    """Passes a stop on and follows the job's attempts, until the workers end, or a deadline comes before they start.

    It also ends this process if the cluster has died, for which Ray Train would wait for ever.
    """
    heard_at = time.monotonic()
    ended = False
    has_a_worker = False
    while not ended:
        ended = bool(wait([fitting], timeout=0.2).done)
        if stop.forced:
            os._exit(Status.FAILED)  # Ray ends the workers of a driver that is gone.
        if stop:
            switchboard.stop.remote(stop.reason)
        if stop.reason == DEADLINE_IS_NEAR and not has_a_worker:
            return
        try:
            attempts = ray.get(switchboard.attempts.remote(), timeout=5)
            has_a_worker = attempts is not None
            policy.learn(attempts or policy.attempts)
            heard_at = time.monotonic()
        except ray.exceptions.RayError as error:
            is_only_slow = isinstance(error, ray.exceptions.GetTimeoutError)
            if not is_only_slow or time.monotonic() - heard_at > _SILENCE_S:
                console.error("The Ray cluster has lost the driver's node. Submit the job again to continue the run.")
                os._exit(Status.FAILED)  # An orderly exit would wait for that node.
