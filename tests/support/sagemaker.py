"""Builds what SageMaker puts under /opt/ml."""

import json
import shutil
from pathlib import Path

import yaml

FROM_S3 = {"S3DistributionType": "FullyReplicated"}


def write_tree(
    root, hyperparameters=None, hosts=("algo-1",), current="algo-1", channels=None, mode="File", synced=True
):
    """`synced` stands for a CheckpointConfig, of which the default folder is one sign."""
    files = {
        "hyperparameters": hyperparameters or {},
        "resourceconfig": {"current_host": current, "hosts": list(hosts), "network_interface_name": "eth0"},
        "inputdataconfig": {name: {"TrainingInputMode": mode, **FROM_S3} for name in channels or {}},
    }
    for folder in ("input/config", "model", "output/data", *(["checkpoints"] if synced else [])):
        Path(root, folder).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        Path(root, f"input/config/{name}.json").write_text(json.dumps(content))
    for name, paths in (channels or {}).items():
        Path(root, "input/data", name).mkdir(parents=True)
        for path in paths:
            shutil.copy(path, Path(root, "input/data", name))
    return {"SAGEMAKER_BASE_DIR": str(Path(root).resolve())}


def small_job(small_config):
    """The small config as channels. Its own data paths lead nowhere, so only the channels can supply the data."""
    folder = Path(small_config).parent
    config = yaml.safe_load(Path(small_config).read_text())
    config["data"] |= {"path": "/nowhere", "val_path": "/nowhere"}
    config["model"] = {"config": "tiny", "overrides": json.loads((folder / "config.json").read_text())}
    Path("job.yaml").write_text(yaml.safe_dump(config))
    return {"config": ["job.yaml"], "train": list(folder.glob("train.*")), "validation": list(folder.glob("val.*"))}
