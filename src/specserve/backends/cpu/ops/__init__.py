"""For each kind of op, a function that adds its phases to a program."""

from collections.abc import Callable
from typing import Any

from specserve.backends.cpu.ops import attention, copy, delta, experts, matmul, norm
from specserve.backends.cpu.program import Program
from specserve.models import graph

LOWER: dict[type[graph.Op], Callable[[Program, Any], object]] = {
    graph.Embedding: lambda program, op: program.output(op, reusable=False),  # The model fills it.
    graph.TargetState: copy.lower_target_state,
    graph.Recurrent: copy.lower_recurrent,
    graph.Either: copy.lower_either,
    graph.Concat: copy.lower_concat,
    graph.Select: copy.lower_select,
    graph.Stack: copy.lower_stack,
    graph.RMSNorm: norm.lower_norm,
    graph.MatMul: matmul.lower_matmul,
    graph.GatedMatMul: matmul.lower_gated,
    graph.SelfAttention: attention.lower_attention,
    graph.DeltaRule: delta.lower_delta,
    graph.Experts: experts.lower_experts,
}
