"""`trainer doctor`: runs every check of this host against a config, and prints what each found."""

import argparse
import contextlib
import os

from entrypoint import checks, platforms
from entrypoint.checks import Finding
from entrypoint.host import devices
from entrypoint.planning import layouts
from entrypoint.planning.foresight import with_what_lora_trains
from entrypoint.platforms.base import Platform
from entrypoint.resolve import make_job, resolve_config, shape_of, steps_done
from trainer.errors import InputError, Status
from trainer.job import Job
from trainer.util import console


def run(options: argparse.Namespace) -> int:
    platform = platforms.detect(os.environ)
    config = resolve_config(options.config, options.settings, platform, options.aws_flags)
    shape = shape_of(config)
    done = steps_done(config)
    job: Job | None = None
    results: dict[str, list[Finding]] = {}
    try:
        found = devices.detect(config.parallel, os.environ)
        job = with_what_lora_trains(make_job(config, shape, platform, found, done))
        results["devices"] = [Finding("ok", job.describe())]
    except InputError as error:
        results["devices"] = [Finding("fail", str(error))]
        with contextlib.suppress(InputError):  # The other checks still tell something.
            job = make_job(config, shape, platform, devices.assume(config.parallel, os.environ), done)
    if job:
        results |= _check_job(job, platform)

    status = Status.DONE
    for name, findings in results.items():
        for finding in findings:
            console.say(f"{finding.level:<6}{name:<15}{' '.join(finding.text.splitlines())}")
            if finding.level == "fail":
                status = Status.BAD_INPUT
    return status


def _check_job(job: Job, platform: Platform) -> dict[str, list[Finding]]:
    """Returns what each check has found, under the check's name."""
    results = {}
    fullest = layouts.fullest_workload(job)
    if layouts.fits(fullest) is False:
        advice = layouts.advice(fullest, layouts.fitting_layouts(fullest))
        results["memory"] = [Finding("warn", f"By its estimate, the job will not fit the devices. {advice}")]
    for name, check in (checks.QUICK | checks.THOROUGH).items():
        results[name] = checks.findings(check, job, platform)
    return results
