"""Attention whose weights are multiplied, after the softmax, by a small MLP of one scalar per pair of queries."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


def apply_gate_mlp(
    relation: Tensor, hidden_weight: Tensor, hidden_bias: Tensor, output_weight: Tensor, output_bias: Tensor
) -> Tensor:
    """Returns sigmoid(MLP(r)) [B, H, ...] for each scalar r in `relation` [B, ...], with one output per head."""
    # Channels-first layout: the channel count is small, so only the axis of query pairs vectorises.
    hidden = torch.addcmul(hidden_bias[:, None], hidden_weight, relation.flatten(1)[:, None])
    logits = torch.baddbmm(output_bias[:, None], output_weight.expand(relation.shape[0], -1, -1), hidden.relu_())
    return logits.sigmoid_().unflatten(-1, relation.shape[1:])


@dataclass(frozen=True)
class RelationGate:
    """The gate sigmoid(MLP(relation[i, j])), and 1 on the diagonal. `relation` gets no gradient."""

    relation: Tensor  # [B, Q, Q]
    weights: tuple[Tensor, ...]  # the weight and bias arguments of `apply_gate_mlp`, in order

    def __call__(self, rows: slice) -> Tensor:
        """Returns the gate values [B, H, rows, Q] for the queries in `rows`."""
        gate = apply_gate_mlp(self.relation[:, rows], *self.weights)
        index = torch.arange(self.relation.shape[1], device=gate.device)
        return torch.maximum(gate, (index[rows, None] == index).to(gate.dtype))


def compute_fused_attention(
    query: Tensor, key: Tensor, value: Tensor, gate: RelationGate, dropout: float
) -> tuple[Tensor, Tensor]:
    """Returns `dropout(weights) @ value` and `weights.sum(-1)` for the gated softmax `weights`. Requires Triton.

    query, key, value: [B, H, Q, width]. No [H, Q, Q] tensor is stored, in either pass.
    """
    seed = torch.randint(2**31 - 1, (1,), device=query.device) if dropout else None
    inputs = [query.to(value.dtype), key.to(value.dtype), value, gate.relation, *gate.weights]
    output, mass, _ = _run_forward_kernel(inputs, seed, dropout)
    return output, mass


@torch.library.custom_op("detr2proj::gated_attention", mutates_args=())
def _run_forward_kernel(inputs: list[Tensor], seed: Tensor | None, dropout: float) -> tuple[Tensor, Tensor, Tensor]:

    from . import gpu

    return gpu.forward(inputs, seed, dropout)


@torch.library.custom_op("detr2proj::gated_attention_backward", mutates_args=())
def _run_backward_kernel(
    grad_output: Tensor,
    grad_mass: Tensor,
    delta: Tensor,
    log_normaliser: Tensor,
    inputs: list[Tensor],
    seed: Tensor | None,
    dropout: float,
) -> tuple[Tensor, Tensor]:

    from . import gpu

    return gpu.backward(grad_output, grad_mass, delta, log_normaliser, inputs, seed, dropout)


@_run_forward_kernel.register_fake
def _(inputs: list[Tensor], seed: Tensor | None, dropout: float) -> tuple[Tensor, Tensor, Tensor]:
    query, _, _, relation, *_ = inputs
    return query.new_empty(query.shape), relation.new_empty(query.shape[:3]), relation.new_empty(query.shape[:3])


@_run_backward_kernel.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    query, _, _, relation, hidden_weight, *_ = arguments[4]
    return relation.new_empty(3, *query.shape), relation.new_empty(query.shape[1], 2 * hidden_weight.shape[0] + 1)


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, seed, ctx.dropout = inputs
    ctx.save_for_backward(*output, seed, *tensors)


def _compute_gradients(ctx: Any, grad_output: Tensor, grad_mass: Tensor, _: Tensor) -> tuple[Any, ...]:
    output, mass, log_normaliser, seed, *inputs = ctx.saved_tensors
    delta = (grad_output.float() * output).sum(-1) + grad_mass * mass  # the softmax's term for each row
    grads, moments = _run_backward_kernel(grad_output, grad_mass, delta, log_normaliser, inputs, seed, ctx.dropout)

    # The gate's logit is linear in r wherever a hidden unit is active, so two sums per unit give all its gradients.
    hidden_weight, hidden_bias, output_weight = inputs[4:7]
    grad_sum, weighted_sum = moments[:, :-1].unflatten(1, (2, -1)).unbind(1)  # [H, units] each
    mlp_grads = (
        (output_weight * weighted_sum).sum(0)[:, None],
        (output_weight * grad_sum).sum(0),
        hidden_weight.T * weighted_sum + hidden_bias * grad_sum,
        moments[:, -1],
    )
    return [*grads.to(output.dtype).unbind(), None, *mlp_grads], None, None


_run_forward_kernel.register_autograd(_compute_gradients, setup_context=_save_context)
