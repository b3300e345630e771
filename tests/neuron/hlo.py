"""Counts what a traced graph does, from its HLO text."""

import collections
import math
import re

_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?(?P<name>[\w.-]+) = (?P<type>\(.*?\)|\S+) (?P<kind>[\w-]+)\((?P<rest>.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
# What a rank sends in a ring of n, for each byte of the result.
_SENT = {
    "all-gather": lambda n: (n - 1) / n,
    "reduce-scatter": lambda n: n - 1,
    "all-reduce": lambda n: 2 * (n - 1) / n,
}
# A compiler fuses element-wise operations and reductions. These need their operands whole in memory.
_NEED_WHOLE_OPERANDS = ("gather", "scatter", "opt-barrier")


def _arrays(text):
    return [(kind, [int(size) for size in sizes.split(",") if size]) for kind, sizes in _ARRAY.findall(text)]


def _bytes(kind, sizes):
    return math.prod(sizes) * (1 if kind == "pred" else int(re.sub(r"\D", "", kind)) // 8)


def total_bytes(text):
    return sum(_bytes(*array) for array in _arrays(text))


def describe(hlo, world, own_groups, logits_size, seq_len):
    """`own_groups` has the rank's tp and pp groups. `logits_size` counts its logits in one micro-batch.

    A square is an array with two axes of `seq_len`, such as attention's scores.
    """
    types, found = {}, collections.Counter()
    for match in filter(None, map(_INSTRUCTION.match, hlo.splitlines())):
        kind, rest, results = match["kind"], match["rest"], _arrays(match["type"])
        types[match["name"]] = results
        operands = [array for name in re.findall(r"%([\w.-]+)", rest) for array in types.get(name, [])]
        found["float64"] += any(dtype == "f64" and sizes for dtype, sizes in results)
        found["powers of arrays"] += kind == "power" and any(sizes for _, sizes in results)
        found["pads"] += kind == "pad"
        found["calls"] += kind == "call"
        if results and results[0][1].count(seq_len) >= 2:
            found["largest square"] = max(found["largest square"], math.prod(results[0][1]))
            found["products that make a square"] += kind == "dot"
        if kind == "dot":
            summed = re.search(r"lhs_contracting_dims=\{([\d,]*)\}", rest)[1].split(",")
            found["flops"] += 2 * math.prod(results[0][1]) * math.prod(operands[0][1][int(at)] for at in summed if at)
        elif kind in _SENT:
            listed = re.findall(r"\{([\d,]+)\}", re.search(r"replica_groups=(\{\}|\S+?\}\})", rest)[1])
            groups = [set(map(int, group.split(","))) for group in listed] or [set(range(world))]
            if (size := len(groups[0])) > 1:
                found[kind] += 1
                reach = next((axis for axis, own in own_groups.items() if any(group <= own for group in groups)), "dp")
                found[f"{reach} bytes"] += round(_SENT[kind](size) * sum(_bytes(*array) for array in results))
        elif kind in _NEED_WHOLE_OPERANDS:
            found["fp32 logits"] += any(dtype == "f32" and math.prod(sizes) == logits_size for dtype, sizes in operands)
    inputs, _, outputs = re.search(r"entry_computation_layout=(.*)", hlo)[1].partition("->")
    for side, text in (("in", inputs), ("out", outputs)):
        found[f"bf16 bytes {side}"] = sum(_bytes(*array) for array in _arrays(text) if array[0] == "bf16")
    return dict(+found)
