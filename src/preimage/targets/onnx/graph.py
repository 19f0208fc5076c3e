"""An ONNX graph, run by PyTorch."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal

import torch
from onnx import AttributeProto, GraphProto, NodeProto, helper
from torch import Tensor

from preimage.errors import Error, first_line, require
from preimage.targets.onnx import arithmetic, layers, quantisation, shapes
from preimage.targets.onnx.reader import parts_in
from preimage.targets.onnx.steps import Operator, Step, as_tensor

_OPERATORS = arithmetic.OPERATORS | layers.OPERATORS | quantisation.OPERATORS | shapes.OPERATORS
_DOMAINS = ("", "ai.onnx", "com.microsoft")

Form = Literal["plain", "vmap", "widened"]


class Graph:
    """Only what `outputs` need is kept, and what does not depend on the input is computed once.

    `form` is `plain`, `vmap` to run under that, or `widened` to run a graph with a batch of 1 on
    more. Raises `Error`, naming the operator, where one has no copy or its copy fails.
    """

    def __init__(self, proto: GraphProto, outputs: Sequence[str], opset: int, form: Form) -> None:
        self.outputs = outputs
        operators = _OPERATORS | ({} if form == "vmap" else layers.FAST_PRODUCTS)
        operators["If"] = partial(_branch, opset=opset, form=form)
        needed, steps = set(outputs), []
        every = quantisation.fuse(step for node in proto.node for step in _steps(node, opset))
        for step in reversed(list(every)):
            if needed & set(step.outputs) - {""}:
                needed.update(step.inputs)
                steps.append(step)
        missing = sorted({step.operator for step in steps} - operators.keys())
        require(not missing, f"the operator {' and '.join(missing)} has no torch copy")

        known: dict[str, Any] = {
            t.name: as_tensor(t) for t in proto.initializer if t.name in needed
        }
        known[""] = None
        live = []
        for step in reversed(steps):
            if step.operator == "Conv" and getattr(known.get(step.inputs[1]), "ndim", 0) == 4:
                # Convolutions follow their weights' layout, and this one is fastest on a CPU.
                known[step.inputs[1]] = known[step.inputs[1]].to(memory_format=torch.channels_last)
            if known.keys() >= set(step.inputs):
                _run(step, operators[step.operator], known)
            else:
                live.append(step)
        if form == "widened":
            operators["Reshape"] = shapes.reshape_widened
        last_use = {name: step for step in live for name in step.inputs if name not in outputs}
        self.constants = {name: known[name] for name in known.keys() & {*last_use, *outputs}}
        self.program = [
            (step, operators[step.operator], {n for n in step.inputs if last_use.get(n) is step})
            for step in live
        ]

    def __call__(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        values = inputs | self.constants
        for step, operator, spent in self.program:
            _run(step, operator, values)
            for name in spent:
                del values[name]
        return tuple(values[name] for name in self.outputs)


def _run(step: Step, operator: Operator, values: dict[str, Any]) -> None:
    try:
        result = operator(*[values[name] for name in step.inputs], **step.attributes)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = first_line(error)
        raise Error(f"the torch copy of the operator {step.operator} fails: {cause}") from error
    results = result if isinstance(result, tuple) else [result]
    values.update(pair for pair in zip(step.outputs, results, strict=False) if pair[0])


def _steps(node: NodeProto, opset: int) -> Iterator[Step]:
    attributes = {attribute.name: _value(attribute) for attribute in node.attribute}
    name = node.op_type if node.domain in _DOMAINS else f"{node.domain}.{node.op_type}"
    inputs = list(node.input)
    if name == "Split":
        attributes["num_outputs"] = len(node.output)
    elif name in ("Softmax", "LogSoftmax") and opset < 13:
        attributes = {"from_axis": attributes.get("axis", 1)}
    elif name == "If":
        inner = list(parts_in(node, NodeProto))
        weights = [t.name for graph in parts_in(node, GraphProto) for t in graph.initializer]
        made = {"", *weights, *(output for part in inner for output in part.output)}
        attributes["names"] = sorted({n for part in inner for n in part.input} - made)
        attributes["built"] = {}
        inputs += attributes["names"]
    return quantisation.expand(Step(name, inputs, list(node.output), attributes))


def _value(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.TENSOR:
        return as_tensor(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _branch(
    condition: Tensor,
    *values: Tensor,
    names: list[str],
    built: dict[bool, Graph],
    then_branch: GraphProto,
    else_branch: GraphProto,
    opset: int,
    form: Form,
) -> tuple[Tensor, ...]:
    if (choice := bool(condition)) not in built:
        proto = then_branch if choice else else_branch
        built[choice] = Graph(proto, [output.name for output in proto.output], opset, form)
    return built[choice](dict(zip(names, values, strict=True)))
