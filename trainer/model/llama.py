"""The one model: Llama's blocks between an embedding and a head. Its `Options` make it any of the other families."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from trainer.model.block import Block, RMSNorm, linear_layer, scaled
from trainer.model.ops import Losses, Ops
from trainer.model.rope import rotation_tables
from trainer.model.shape import ModelShape
from trainer.model.stages import PipelineStage, split_model

MaskWith = Callable[[int | None], Any]  # Takes a sliding window, or None, and makes a mask for `Ops.attend`.


class Llama(nn.Module):
    """The whole model, or a pipeline rank's stages of it, under the whole model's names.

    It is built on the meta device, with no values: the backend allocates and fills its part.
    """

    cos: torch.Tensor
    sin: torch.Tensor
    cp: int  # How many context-parallel ranks share the sequence.

    def __init__(self, ops: Ops, recompute: str = "none", stages: Sequence[PipelineStage] | None = None) -> None:
        super().__init__()
        shape = ops.partition.shape
        self.shape = shape
        self.partition = ops.partition
        self.make_mask = ops.mask
        self.loss = ops.loss
        self.stages = list(stages or split_model(shape))
        with torch.device("meta"):
            has_tied_head = self.stages[-1].is_last and shape.tie_word_embeddings
            if self.stages[0].is_first or has_tied_head:
                self.embed_tokens = ops.embedding()
            self.layers = nn.ModuleList()
            for stage in self.stages:
                for index in stage.layers:
                    self.layers.add_module(str(index), Block(ops, index, recompute))
            if self.stages[-1].is_last:
                self.norm = RMSNorm(ops, "norm")
                self.lm_head = None if shape.tie_word_embeddings else linear_layer(ops, "lm_head")
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(shape.is_trained(name))

    def reconfigure(self, shape: ModelShape, recompute: str) -> None:
        """Takes a later phase's RoPE settings and recompute. `set_positions` has to follow."""
        self.shape = shape
        for block in self.layers:
            cast(Block, block).recompute_mode = recompute

    def set_positions(self, seq_len: int, device: torch.device, own: torch.Tensor | None = None) -> None:
        """Puts RoPE's tables and the other constants on the device.

        Where ranks share the sequence, `own` lists the positions of this rank's tokens.
        """
        cos, sin = rotation_tables(self.shape, seq_len)
        if own is not None:
            cos = cos[own]
            sin = sin[own]
        self.cos = cos.to(device)
        self.sin = sin.to(device)
        self.cp = seq_len // len(cos)
        if self.partition.padded_heads:
            self._mark_padded_heads(device)

    def _mark_padded_heads(self, device: torch.device) -> None:
        """Ranks with no padding get a mark too, so that all ranks trace the same operations."""
        heads = torch.arange(self.partition.query_heads)
        is_padding = (heads >= self.partition.real_query_heads)[:, None, None].to(device)
        for block in self.layers:
            cast(Block, block).self_attn.is_padding = is_padding

    @property
    def head(self) -> torch.Tensor:
        """The weight that turns hidden states into logits. In a tied model it is the embedding's."""
        return cast(torch.Tensor, (self.lm_head or self.embed_tokens).weight)

    def hidden_states(
        self, tokens: torch.Tensor, starts: np.ndarray | None = None, stage: PipelineStage | None = None
    ) -> torch.Tensor:
        """Turns [batch, seq] ids into what the head reads.

        `starts` keeps documents apart. For each token of the whole sequence it has the position at which the token's
        document begins. It is an array because FSDP would move a tensor to the device.
        A `stage` that is not the first takes the hidden states of the one before, in place of ids.
        """
        stage = stage or self.stages[0]
        hidden = self._embed(tokens) if stage.is_first else tokens
        if self.shape.lora and torch.is_grad_enabled() and not hidden.requires_grad:
            # Without this, torch-xla's recompute would give the first adapters no gradient.
            hidden = hidden.detach().requires_grad_()
        length = len(hidden) * self.partition.tp  # Attention gathers the tensor-parallel ranks' parts of the sequence.
        seq_len = length * self.cp
        mask_with = functools.partial(self._document_mask, starts, hidden.shape[1], seq_len)
        masks = self._masks(stage, seq_len, mask_with)
        return self._run_stage(stage, hidden, self.cos[:length], self.sin[:length], masks)

    def hidden_states_at(self, tokens: torch.Tensor, positions: torch.Tensor, mask_with: MaskWith) -> torch.Tensor:
        """Does the same for a whole model on one rank, with the caller's own [seq] positions and masks."""
        [stage] = self.stages
        masks = self._masks(stage, len(self.cos), mask_with)
        return self._run_stage(stage, self._embed(tokens), self.cos[positions], self.sin[positions], masks)

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return scaled(self.embed_tokens(tokens), self.shape.options.embedding_multiplier)

    def _run_stage(
        self, stage: PipelineStage, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, masks: list[Any]
    ) -> torch.Tensor:
        for index, mask in zip(stage.layers, masks, strict=True):
            hidden = self.layers.get_submodule(str(index))(hidden, cos, sin, mask)
        if not stage.is_last:
            return hidden
        # The head is linear, so dividing its input divides the logits.
        return scaled(self.norm(hidden), 1 / self.shape.options.logits_scaling)

    def _masks(self, stage: PipelineStage, seq_len: int, mask_with: MaskWith) -> list[Any]:
        """Returns the mask of each of a stage's layers. Layers with the same window share one."""
        windows = [self.shape.window_of(index, seq_len) for index in stage.layers]
        by_window = {window: mask_with(window) for window in dict.fromkeys(windows)}
        return [by_window[window] for window in windows]

    def _document_mask(self, starts: np.ndarray | None, samples: int, seq_len: int, window: int | None) -> Any:
        if starts is not None:
            return self.make_mask(torch.from_numpy(starts), window, self.cos.device)
        if window:
            one_document = torch.zeros(samples, seq_len, dtype=torch.int32)
            return self.make_mask(one_document, window, self.cos.device)
        return None

    def forward(
        self,
        tokens: torch.Tensor,
        labels: torch.Tensor | None,
        starts: np.ndarray | None = None,
        stage: PipelineStage | None = None,
        *,
        per_token: bool = False,
    ) -> torch.Tensor | Losses:
        """Returns the summed loss of the counted [batch, seq] labels. With no labels, returns the hidden states.

        With `per_token` it returns each label's loss beside that sum.
        """
        hidden = self.hidden_states(tokens, starts, stage)
        if labels is None:
            return hidden
        losses = self.loss(hidden, self.head, labels.t().contiguous())
        return Losses(losses.total, losses.by_token.t()) if per_token else losses.total
