"""The forms of text that Kubernetes and KubeRay accept: names, labels, quantities and so on."""

import re
from dataclasses import dataclass
from decimal import Decimal

_DNS_LABEL = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_DNS_NAME = rf"{_DNS_LABEL}(\.{_DNS_LABEL})*"
_WORD = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_PREFIX = rf"(?=[^/]{{1,253}}/){_DNS_NAME}/"
_QUANTITY = re.compile(r"(?P<number>\+?(\d+\.?\d*|\.\d+))(?P<suffix>[KMGTPE]i|[numkMGTPE]|[eE][+-]?\d{1,3})?")
_DECIMAL_EXPONENTS = {"n": -9, "u": -6, "m": -3, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
# The grammar of a container image's reference: a registry, a path, a tag and a digest.
_REGISTRY = r"([\w-]+(\.[\w-]+)+|[\w-]+(?=:\d)|\[[0-9a-fA-F:]+\])(:\d+)?/"
_PATH_PART = r"[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*"
_IMAGE = rf"({_REGISTRY})?{_PATH_PART}(/{_PATH_PART})*(:\w[\w.-]{{0,127}})?(@[a-z0-9]+:[0-9a-f]{{32,}})?"
_PLACEHOLDER = "[A-Z_]+"  # Such as IMAGE, for a file that is only read, or that another tool fills in.

_DNS_LABEL_RULE = "lower-case letters, digits and inner dashes"
_WORD_RULE = "at most 63 letters, digits and inner dashes, dots or underscores"


@dataclass(frozen=True)
class Format:
    pattern: str
    description: str  # Completes "It must be ...".

    def accepts(self, text: str) -> bool:
        return bool(re.fullmatch(self.pattern, text, re.ASCII | re.DOTALL))


def _at_most(length: int) -> str:
    return rf"(?=.{{0,{length}}}\Z)"


FORMATS = {
    "text": Format(".*", "text"),
    "dns label": Format(_at_most(63) + _DNS_LABEL, f"at most 63 {_DNS_LABEL_RULE}"),
    "dns name": Format(_at_most(253) + _DNS_NAME, f"at most 253 {_DNS_LABEL_RULE} or dots"),
    "label key": Format(f"({_PREFIX})?{_WORD}", f"{_WORD_RULE}, after an optional prefix such as example.com/"),
    "annotation key": Format(f"(?i:{_PREFIX})?{_WORD}", f"{_WORD_RULE}, after an optional prefix such as example.com/"),
    "label value": Format(f"({_WORD})?", _WORD_RULE),
    "quantity": Format(_QUANTITY.pattern, "a quantity that is not negative, such as 2, 500m or 8Gi"),
    "resource name": Format(
        f"cpu|memory|ephemeral-storage|hugepages-{_QUANTITY.pattern}|{_PREFIX}{_WORD}",
        "cpu, memory, ephemeral-storage, hugepages-SIZE, or a device such as nvidia.com/gpu",
    ),
    "variable name": Format("[ -<>-~]+", "printable ASCII with no equals sign"),
    "file name": Format(_at_most(253) + r"(?!\.\Z|\.\.)[\w.-]+", "letters, digits, dashes, dots and underscores"),
    "port name": Format(_at_most(15) + "(?=.*[a-z])[a-z0-9]+(-[a-z0-9]+)*", f"at most 15 {_DNS_LABEL_RULE}"),
    "absolute path": Format("/.*", "a path that begins with /"),
    "inner path": Format(r"(?!/|(.*/)?\.\.(/|\Z)).*", "a relative path with no .. in it"),
    "host path": Format(r"(?!(.*/)?\.\.(/|\Z)).*", "a path with no .. in it"),
    "pod field": Format(
        r"metadata\.(name|namespace|uid|(labels|annotations)(\['.+'\])?)|spec\.(nodeName|serviceAccountName)"
        r"|status\.(host|pod)IPs?",
        "a field that a pod can read of itself, such as metadata.name",
    ),
    "image": Format(f"{_IMAGE}|{_PLACEHOLDER}", "an address such as example.com/name:tag, with the name in lower case"),
    # KubeRay makes the names of pods, clusters and Services from these.
    "group name": Format(_at_most(63) + f"(?i:{_DNS_NAME})", "at most 63 letters, digits and inner dashes or dots"),
    "job name": Format(_at_most(47) + f"(?=[a-z]){_DNS_LABEL}", f"at most 47 {_DNS_LABEL_RULE}, from a letter on"),
}


def amount(quantity: str) -> Decimal:
    """Returns the value of a valid quantity, such as 0.5 for 500m."""
    parts = _QUANTITY.fullmatch(quantity)
    assert parts, quantity
    number = Decimal(parts["number"])
    suffix = parts["suffix"] or ""
    if suffix.endswith("i"):
        return number * 1024 ** ("KMGTPE".index(suffix[0]) + 1)
    if suffix in _DECIMAL_EXPONENTS:
        return number.scaleb(_DECIMAL_EXPONENTS[suffix])
    return Decimal(quantity)
