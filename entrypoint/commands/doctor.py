"""`trainer doctor`: runs every check of this host against a config, and prints what each found."""

import argparse
import contextlib
import os

from entrypoint import checks, platforms
from entrypoint.checks import Finding
from entrypoint.host import devices
from entrypoint.planning import layouts
from entrypoint.resolve import make_job, resolve_config, shape_of, steps_done
from trainer.errors import InputError, Status
from trainer.job import Job
from trainer.util import console


def run(options: argparse.Namespace) -> int:
    platform = platforms.detect(os.environ)
    config = resolve_config(options.config, options.settings, platform, options.sample_flags)
    shape, done = shape_of(config), steps_done(config)
    job: Job | None = None
    results: dict[str, list[Finding]] = {}
    try:
        job = make_job(config, shape, platform, devices.detect(config.parallel, os.environ), done)
        results["devices"] = [Finding("ok", job.describe())]
    except InputError as error:
        results["devices"] = [Finding("fail", str(error))]
        with contextlib.suppress(InputError):  # The other checks still tell something.
            job = make_job(config, shape, platform, devices.assume(config.parallel, os.environ), done)
    if job:
        if layouts.fits(fullest := layouts.fullest_workload(job)) is False:
            advice = layouts.advice(fullest, layouts.fitting_layouts(fullest))
            results["memory"] = [Finding("warn", f"By its estimate, the job will not fit the devices. {advice}")]
        results |= {
            name: checks.findings(check, job, platform) for name, check in (checks.QUICK | checks.THOROUGH).items()
        }
    for name, found in results.items():
        for finding in found:
            console.say(f"{finding.level:<6}{name:<15}{' '.join(finding.text.splitlines())}")
    return (
        Status.BAD_INPUT if any(item.level == "fail" for found in results.values() for item in found) else Status.DONE
    )
