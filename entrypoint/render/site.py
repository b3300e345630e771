"""What belongs to a site and not to a run: the files of `--patch`, and the variables of `--env`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from entrypoint.render.arguments import sbatch_name
from entrypoint.render.kubernetes import fields
from trainer.config.values import TextLoader, parse_yaml
from trainer.errors import InputError, hint
from trainer.storage.paths import expand_home
from trainer.storage.textfile import read_text

# The object of Kubernetes or KubeRay that each section patches.
_KUBERAY_OBJECTS = {
    "metadata": "ObjectMeta",
    "head": "PodTemplate",
    "worker": "PodTemplate",
    "job": "RayJobSpec",
    "cluster": "RayClusterSpec",
    "networkPolicy": "NetworkPolicySpec",
}
# One file may serve several platforms. SageMaker's keys are those of its request, which begin with a capital.
SECTIONS: dict[str, dict[str, type]] = {
    "kuberay": dict.fromkeys(_KUBERAY_OBJECTS, dict),
    "docker": {"docker": list},
    "slurm": {"sbatch": dict, "srun": list},
}
QUEUE_LABELS = {"volcano": "volcano.sh/queue-name", "kueue": "kueue.x-k8s.io/queue-name"}
_KINDS = {"env": dict} | {key: kind for keys in SECTIONS.values() for key, kind in keys.items()}
_NAME_KEYS = ("name", "Name", "ChannelName", "Key", "groupName")
# Where the other platforms want text, although the value may look like a number or a boolean.
_TEXT_BELOW = {"Environment", "HyperParameters", "Tags", "env", "docker", "sbatch", "srun"}
_TEXT_AT = re.compile(r"(?i).*(name|namespace|key|value|path)")
# The forms in which a value without quotes is read as each of YAML's types.
_BOOLEAN = {"bool": r"(?i)true|false|yes|no|on|off"}
_INTEGER = {"int": r"-?[1-9]\d*|0"}
_FILE_MODE = {"int": r"[1-9]\d*|0|0o?[0-7]+"}
_FRACTION = {"float": r"-?\d*\.\d+"}


@dataclass(frozen=True)
class Site:
    patch: dict[str, Any] = field(default_factory=dict)  # The part for this platform.
    variables: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, platform: str, file: str | None, assignments: Sequence[str]) -> "Site":
        content = _read_patch(file) if file else {}
        variables = {name: value for name, value in content.get("env", {}).items() if value is not None}
        for assignment in assignments:
            name, equals, value = assignment.partition("=")
            if not equals:
                raise InputError(f"--env {name} has no value. Write it as NAME=VALUE.")
            variables[name] = value
        for name, value in variables.items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name)) or not isinstance(value, str) or "\0" in value:
                raise InputError(f"{name!r} is no variable's name, or its value is not text.")
        if "sbatch" in content:
            content["sbatch"] = {sbatch_name(str(name)): value for name, value in content["sbatch"].items()}
        ours = SECTIONS[platform] if platform in SECTIONS else content.keys() - _KINDS.keys()
        return cls({key: value for key, value in content.items() if key in ours}, variables)

    @property
    def nodes(self) -> int | None:
        """The number of nodes that the patch asks for. Of a range such as 2-4, Slurm gives as many as it can."""
        resources = self.patch.get("ResourceConfig")
        count = resources.get("InstanceCount") if isinstance(resources, dict) else None
        given = self.patch.get("sbatch", {}).get("nodes", count)
        most = str(given).rpartition("-")[2]
        return int(most) if most.isdecimal() else None


def merge(ours: Any, patch: Any) -> Any:
    """Merges mappings by key and lists of named items by name. Null removes a key, and any other value replaces."""
    if isinstance(patch, dict):
        kept = ours if isinstance(ours, dict) else {}
        merged = kept | {key: merge(kept.get(key), value) for key, value in patch.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if not isinstance(patch, list):
        return patch
    name = next((key for key in _NAME_KEYS if all(isinstance(item, dict) and key in item for item in patch)), None)
    if not (patch and name):
        return [merge(None, item) for item in patch]
    items = list(ours) if isinstance(ours, list) else []
    unmatched = {item.get(name): index for index, item in enumerate(items)}
    for item in patch:
        # A name may come twice, as a volume does of which a part is mounted at another path.
        is_ours = isinstance(item[name], str) and not {"subPath", "mountPath"} <= item.keys()
        if is_ours and item[name] in unmatched:
            index = unmatched.pop(item[name])
            items[index] = merge(items[index], item)
        else:
            items.append(merge(None, item))
    return [item for item in items if item.get("$patch") != "delete"]


def _read_patch(file: str) -> dict[str, Any]:
    content = parse_yaml(read_text(expand_home(file)), file, _PatchLoader)
    if not isinstance(content, dict | None):
        raise InputError(f"{file} must hold sections such as `worker:`, but holds a {type(content).__name__}.")
    content = {key: value for key, value in (content or {}).items() if value is not None or key not in _KINDS}
    for key, value in content.items():
        if key in _KINDS and not isinstance(value, _KINDS[key]):
            raise InputError(f"{key} in {file} must be a {'list' if _KINDS[key] is list else 'mapping'}.")
        if _KINDS.get(key) is list and not all(isinstance(item, str) for item in value):
            raise InputError(f"Each item of {key} in {file} must be one argument. Quote one that has a colon.")
        if key not in _KINDS and (not str(key)[:1].isupper() or str(key).lower().rstrip("s") in _KINDS):
            raise InputError(
                f"Unknown key {key} in {file}.{hint(str(key), _KINDS)} A patch has {', '.join(_KINDS)}, or the keys "
                "of a SageMaker request."
            )
    return content


class _PatchLoader(TextLoader):
    """Reads numbers and booleans as such, except where the platforms want text."""

    path: tuple[str, ...] = ()

    def compose_node(self, parent: Any, index: Any) -> Any:
        above = self.path
        if isinstance(index, yaml.Node) and index.value != "<<":
            self.path = (*above, str(index.value))
        node = super().compose_node(parent, index)
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        if isinstance(node, yaml.ScalarNode) and node.style is None and not is_key:
            for tag, pattern in _forms_at(self.path).items():
                if re.fullmatch(pattern, node.value):
                    node = yaml.ScalarNode(f"tag:yaml.org,2002:{tag}", node.value, node.start_mark, node.end_mark)
        self.path = above
        return node


def _forms_at(path: tuple[str, ...]) -> dict[str, str]:
    """Returns the forms other than text that the value at this place of a patch may have."""
    if not path:
        return {}
    section, *keys = path
    if section not in _KUBERAY_OBJECTS:
        is_text = _TEXT_BELOW.intersection(path[-2:]) or _TEXT_AT.fullmatch(path[-1])
        return {} if is_text else _BOOLEAN | _INTEGER
    kind = fields.kind_at(_KUBERAY_OBJECTS[section], keys) or "text"
    if kind == "boolean":
        return _BOOLEAN
    if kind == "number":
        return _INTEGER | _FRACTION
    if kind == "port or name" or fields.RANGE.fullmatch(kind):
        return _FILE_MODE if path[-1] in ("mode", "defaultMode") else _INTEGER
    return {}
