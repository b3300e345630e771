"""Ray mode. This file does not import Ray, because Ray reads some variables as it is imported."""

import secrets
from collections.abc import Mapping

# Ray's workers lower their own priority by 15 as they start, and only a privileged process could raise it again.
USUAL_PRIORITY = {"RAY_worker_niceness": "0"}


def ray_environment(local_cluster: bool, user: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables for a Ray driver. Set them before Ray is imported."""
    variables = {
        "RAY_COLOR_PREFIX": "0",
        "RAY_DEDUP_LOGS_ALLOW_REGEX": "step=",
        "RAY_DEDUP_LOGS_SKIP_REGEX": "Failed to query Ray Train Controller|'PreemptionWatcher'",  # Harmless in 2.61.
    }
    if local_cluster:
        variables |= USUAL_PRIORITY | {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # It would report that reporting is off.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps the cluster on loopback.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
    return {name: user.get(name, value) for name, value in variables.items()}
