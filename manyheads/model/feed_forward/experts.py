"""A mixture of experts in place of the feed-forward, as in Switch and NLLB.

A balance loss needs the loads of the whole step before its first backward pass. So the loads are evened out by a bias
on the router's logits instead, which changes once a step. Its gradient is each expert's excess load, and nothing else.
"""

import math
from dataclasses import replace
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor, nn

from manyheads.backends.generic import Backend
from manyheads.config.schema import Config
from manyheads.errors import UserError
from manyheads.model.aux_losses import AuxLoss
from manyheads.model.batch import Tokens
from manyheads.model.dropout import Dropout
from manyheads.model.feed_forward.base import FeedForward
from manyheads.model.feed_forward.dense import Dense, activated
from manyheads.model.sublayer import Site, matrix_elements
from manyheads.parallel.experts import ExpertLinear, count_by_expert, through_experts
from manyheads.parallel.parameters import ZEROS, Init, new_parameter, xavier
from manyheads.parallel.sequence import shard_of, whole_of
from manyheads.parallel.tensor import copy_to_group

LOAD = "experts/load"  # the name under which each expert's share of the tokens is logged
BIAS_GAIN = 128  # Adam moves one bias far more slowly than a whole row of weights moves its logit
_BALANCE_WEIGHT = 1e-3  # Adam ignores it. It only keeps the bias out of the gradient's norm
# Every other expert's share is this much larger. A load that met its share exactly would leave a gradient of rounding
# errors alone, which differ between layouts and which Adam magnifies.
_TILT = 1.3e-3
_SPREAD = 0.1  # the standard deviation of a new router's logits


def initial_gate(experts: int) -> float:
    """Return about the largest probability that a new router gives a token.

    It uses Blom's estimate of the largest of some normal values.
    """
    return math.exp(_SPREAD * NormalDist().inv_cdf((experts - 0.375) / (experts + 0.25))) / experts


class Router(nn.Module):
    """The module that rates the experts for each token. Each tensor rank has its own tokens."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        config = site.config
        self.group = site.group
        self.backend = site.backend
        self.weight = new_parameter((config.experts, config.d_model), Init("normal", (_SPREAD * config.d_model**-0.5,)))
        self.bias = new_parameter((config.experts,), ZEROS)

    def forward(self, x: Tensor) -> Tensor:
        """Return each expert's probability for each token: [tokens, d_model] -> fp32 [tokens, experts]."""
        exact = torch.promote_types(x.dtype, torch.float32)
        weight = copy_to_group(self.weight, self.group).to(exact)
        bias = self.bias.detach().to(exact)
        return _Logits.apply(x, weight, self.backend).add(bias, alpha=BIAS_GAIN).softmax(1)

    def balance(self, loads: Tensor) -> Tensor:
        """Return a loss of zero, whose gradient lowers the bias of each expert that has more than its share.

        `loads` [experts] has the count of tokens that each was given.
        """
        bias = copy_to_group(self.bias, self.group).to(loads.dtype)
        tilt = torch.arange(len(loads), device=loads.device) % 2 * _TILT
        return (bias - bias.detach()).dot(loads - loads.mean() * (1 + tilt - tilt.mean()))


class _Logits(torch.autograd.Function):
    """The router's product, computed in the weight's type without keeping a copy of the input in that type."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, backend: Backend) -> Tensor:
        ctx.save_for_backward(x, weight)
        return backend.linear(x.to(weight.dtype), weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        return (grad @ weight).to(x.dtype), grad.T @ x.to(weight.dtype), None


class Experts(FeedForward, takes_shards=True, tokenwise=True):
    """A feed-forward sublayer that sends each token to a few of its experts: [tokens, d_model] -> the same.

    Its matrices have the names and layout of `Dense`'s, with the experts on a new first axis.
    """

    capture_obstacle = "experts get another count of tokens from each batch"

    @classmethod
    def check(cls, config: Config) -> None:
        model = config.model
        if model.experts_per_token > model.experts:
            raise UserError(f"model.experts_per_token={model.experts_per_token} is over model.experts={model.experts}")

    def __init__(self, site: Site, settings: Any = None) -> None:
        super().__init__(site, settings)
        config = site.config
        experts = config.experts
        d_model = config.d_model
        d_ff = config.d_ff
        self.router = Router(site)
        up_shape = (experts, 2 * d_ff if config.is_gated else d_ff, d_model)
        down_shape = (experts, d_ff, d_model)
        self.up = ExpertLinear(up_shape, xavier(d_model, d_ff), site.experts, site.backend, config.bias, False)
        self.down = ExpertLinear(
            down_shape, xavier(d_ff, d_model, site.gain), site.experts, site.backend, config.bias, True
        )
        self.up.parts = {"gate": 1, "up": 1} if config.is_gated else {"up": 1}
        self.dropout = Dropout(config.expert_dropout, f"{site.name}.experts", site.backend)
        # They begin by adding nothing, so that a dense model can be the start of this one.
        wide = replace(site, config=config.model_copy(update={"d_ff": config.shared_experts * d_ff}), gain=0.0)
        self.shared = Dense(wide) if config.shared_experts else None

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        site = self.site
        if site.takes_shards:
            y = self._routed(x, tokens)
        else:
            y = whole_of(self._routed(shard_of(x, site.group), tokens), site.group, tokens.count)
        return y if self.shared is None else y + self.shared(x, tokens)

    def _routed(self, x: Tensor, tokens: Tokens) -> Tensor:
        """Send this tensor rank's tokens to their experts, and return the weighted outputs: [tokens, d_model].

        One expert is weighted by its probability, and several by their shares.
        """
        site = self.site
        per_token = self.site.config.experts_per_token
        probabilities = self.router(x)
        gates, chosen = probabilities.topk(per_token)
        if not tokens.share:  # a dummy batch's tokens are all alike, and would fill one rank's memory
            chosen = torch.arange(chosen.numel(), device=x.device).view_as(chosen) % site.config.experts
        if per_token > 1:
            gates = gates / gates.sum(1, keepdim=True)
        gates = self.dropout(gates, tokens.noise_of_shard(site.group))
        if site.config.expert_scale != 1:
            gates = gates * site.config.expert_scale
        if tokens.aux_losses is not None:
            real = max(tokens.count - site.group.rank * len(x), 0)
            tokens.aux_losses.extend(self._aux_losses(probabilities[:real].detach(), chosen[:real]))
        rows = x[:, None].expand(-1, per_token, -1).flatten(0, 1)
        rows = through_experts(rows, chosen.flatten(), site.config.experts, self._compute, site.experts, site.backend)
        weighted = rows * gates.to(x.dtype).view(-1, 1)
        return weighted.unflatten(0, (-1, per_token)).sum(1) if per_token > 1 else weighted

    def _compute(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Run this rank's experts on `rows` [rows, d_model], which are sorted by expert, with `counts` for each."""
        site = self.site
        sizes = site.backend.group_sizes(counts, rows)
        return self.down(activated(self.up(rows, sizes), site.config.activation, site.backend, self.up), sizes)

    def _aux_losses(self, probabilities: Tensor, chosen: Tensor) -> list[AuxLoss]:
        """Return the loss that balances the router, and the experts' loads and the router's entropy for the logs.

        The logs take the mean over tensor ranks, which here have different tokens.
        """
        loads = count_by_expert(chosen, probabilities.shape[1]).to(probabilities.dtype)
        ranks = self.site.group.size
        return [
            AuxLoss("", self.router.balance(loads), _BALANCE_WEIGHT),
            AuxLoss(LOAD, ranks * loads / chosen.shape[1], 0),
            AuxLoss("experts/entropy", ranks * torch.special.entr(probabilities).sum(), 0),
        ]

    def flops(self, tokens: float, keys: float) -> float:
        config = self.site.config
        routed = matrix_elements(self.up) + matrix_elements(self.down)
        return 2 * tokens * (matrix_elements(self) - routed * (1 - config.experts_per_token / config.experts))
