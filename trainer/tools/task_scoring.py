"""Scores a task's requests in one process.

The requests of a question begin alike, and with shots that beginning is most of their length. So the model reads each
question as a tree: the shared beginning once, and then a branch for each choice. A run cannot do that, because the
kernels of its devices take only masks of whole documents.
"""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from trainer.backends.native.attention import ungrouped_on_accelerators
from trainer.model.llama import Llama
from trainer.tasks.task import EncodedQuestion, Task
from trainer.util.prefix import common_prefix

_TRUNK = -1  # In the place of a branch's number.
# The trees of one forward pass have about this many tokens. An accelerator needs more to be busy.
_TOKENS_ON_A_CPU = 1024
_TOKENS_ON_AN_ACCELERATOR = 8192


@dataclass(frozen=True)
class _Tree:
    """One question. The first three arrays describe its input tokens, and the next two the ids that are scored."""

    tokens: np.ndarray
    positions: np.ndarray  # Each branch goes on from the end of the trunk.
    branches: np.ndarray
    predictors: np.ndarray  # Which of the tokens predicts each scored id.
    labels: np.ndarray
    scored: tuple[int, ...]  # How many of the labels belong to each request.

    @classmethod
    def of(cls, question: EncodedQuestion, seq_len: int) -> "_Tree":
        requests = [question.request(index, seq_len) for index in range(len(question.scored))]
        inputs = [request.ids[:-1].tolist() for request in requests]
        trunk = common_prefix(inputs)
        tokens = list(trunk)
        positions = list(range(len(trunk)))
        branches = [_TRUNK] * len(trunk)
        predictors = []
        for number, (request, ids) in enumerate(zip(requests, inputs, strict=True)):
            branch = ids[len(trunk) :]
            places = [*range(len(trunk)), *range(len(tokens), len(tokens) + len(branch))]
            predictors += places[-request.scored :]
            tokens += branch
            positions += range(len(trunk), len(ids))
            branches += [number] * len(branch)
        labels = np.concatenate([request.ids[-request.scored :] for request in requests])
        return cls(
            np.array(tokens), np.array(positions), np.array(branches), np.array(predictors), labels, question.scored
        )


class _TreeMask:
    """Lets a token see the trunk of its tree, and its own branch. The trees follow each other in one sample."""

    def __init__(self, trees: list[_Tree], device: torch.device, window: int | None) -> None:
        self._masks = []
        for tree in trees:
            query_positions = tree.positions[:, None]
            is_on_the_way = (tree.branches == _TRUNK) | (tree.branches[:, None] == tree.branches)
            is_visible = is_on_the_way & (tree.positions <= query_positions)
            if window:
                is_visible &= tree.positions > query_positions - window
            self._masks.append(torch.from_numpy(is_visible).to(device))

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, context: None) -> torch.Tensor:
        keys, values = ungrouped_on_accelerators(queries, keys, values)
        attend = functools.partial(
            functional.scaled_dot_product_attention, enable_gqa=queries.shape[1] != keys.shape[1]
        )
        sizes = [len(mask) for mask in self._masks]
        by_tree = zip(queries.split(sizes, 2), keys.split(sizes, 2), values.split(sizes, 2), self._masks, strict=True)
        return torch.cat([attend(*of_tree) for of_tree in by_tree], dim=2)


@torch.no_grad()
def log_likelihoods(model: Llama, task: Task, seq_len: int) -> np.ndarray:
    """Returns the log-likelihood of each of the task's requests."""
    trees = (_Tree.of(question, seq_len) for question in task.questions)
    tokens_at_once = _TOKENS_ON_A_CPU if model.head.is_cpu else _TOKENS_ON_AN_ACCELERATOR
    return np.concatenate([_score(model, group) for group in _in_groups(trees, tokens_at_once)])


def _in_groups(trees: Iterable[_Tree], tokens_at_once: int) -> Iterator[list[_Tree]]:
    group: list[_Tree] = []
    for tree in trees:
        group.append(tree)
        if sum(len(each.tokens) for each in group) >= tokens_at_once:
            yield group
            group = []
    if group:
        yield group


def _score(model: Llama, trees: list[_Tree]) -> np.ndarray:
    """Runs one forward pass. Only the tokens that predict a scored id go through the head."""
    device = model.head.device

    def joined(arrays: Iterable[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(list(arrays))).to(device, torch.int64)

    tokens = joined(tree.tokens for tree in trees)
    positions = joined(tree.positions for tree in trees)
    hidden = model.hidden_states_at(tokens[None], positions, functools.partial(_TreeMask, trees, device))

    tree_starts = np.cumsum([0, *(len(tree.tokens) for tree in trees[:-1])])
    predictors = joined(start + tree.predictors for start, tree in zip(tree_starts, trees, strict=True))
    labels = joined(tree.labels for tree in trees)
    losses = model.loss(hidden[predictors], model.head, labels[:, None]).by_token.flatten().cpu().double()
    by_request = losses.split([count for tree in trees for count in tree.scored])
    return np.array([-float(of_request.sum()) for of_request in by_request])
