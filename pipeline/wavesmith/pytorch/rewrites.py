"""Changes to an ATen graph that keep its results, and give its kernels less to do."""

import torch
from torch import fx

from wavesmith.pytorch.mutations import aliases
from wavesmith.pytorch.rules import rule_for
from wavesmith.pytorch.steps import aten, is_operator, is_view, value_of

_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


def merge_repeats(graph: fx.Graph) -> None:
    """Each layer of a model may work out the same mask."""
    (output,) = graph.find_nodes(op="output")
    written = [node.args[0] for node in graph.nodes if is_operator(node) and node.target._schema.is_mutable]
    kept = [each for each in (*output.all_input_nodes, *written) if isinstance(each, fx.Node)]
    own_memory = set().union(*map(aliases, kept))
    first: dict[object, fx.Node] = {}
    for node in [each for each in graph.nodes if is_operator(each)]:
        if node.target._schema.is_mutable:
            first.clear()
        # Two selects' lengths are two symbols.
        elif (rule_for(node) or is_view(node)) and node not in own_memory and not node.meta.get("unbacked_bindings"):
            earlier = first.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)


def pass_host_numbers(graph: fx.Graph) -> None:
    """Dynamo makes a Python float that may change into a tensor on the host. A GPU's kernel takes it as a number."""
    numbers: dict[fx.Node, fx.Node] = {}
    for node in [each for each in graph.nodes if each.target in _ARITHMETIC and len(each.all_input_nodes) == 2]:
        result, array, other = map(value_of, (node, *node.all_input_nodes))
        is_on_host = isinstance(other, torch.Tensor) and other.is_cpu and other.is_floating_point() and not other.dim()
        if is_on_host and result.is_cuda and result.is_floating_point() and array.dtype == result.dtype:
            if (source := node.all_input_nodes[1]) not in numbers:
                with graph.inserting_before(node):
                    numbers[source] = graph.call_function(float, (source,))
                numbers[source].meta["val"] = 1.0
            node.replace_input_with(source, numbers[source])
