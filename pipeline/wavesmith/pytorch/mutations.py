"""Write to a graph's inputs in place. AOTAutograd has turned each such write into a new tensor and a copy back."""

import operator

from torch import fx
from torch.utils._pytree import tree_leaves

from wavesmith.pytorch.steps import aten, is_operator, is_view, value_of

# Each gives its first operand with a part changed, and has a twin that changes it where it lies.
_UPDATES = {"copy", "put", "index_copy", "index_put", "index_add", "index_fill", "index_reduce", "masked_scatter"}
_UPDATES |= {"scatter", "scatter_add", "scatter_reduce"}
# Each gives its first operand with this view of it replaced by the second.
_SCATTERS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}


def _is_update(node: fx.Node) -> bool:
    return is_operator(node) and node.target.namespace == "aten" and node.target.overloadpacket.__name__ in _UPDATES


def _shares_memory(node: fx.Node) -> bool:
    """With its first operand."""
    is_in_place = is_operator(node) and node.target._schema.is_mutable
    return is_in_place or is_view(node) or (node.target is operator.getitem and is_view(node.args[0]))


def aliases(node: fx.Node) -> set[fx.Node]:
    while _shares_memory(node):
        node = node.args[0]
    found, waiting = set(), [node]
    while waiting:
        found.add(node := waiting.pop())
        waiting += [user for user in node.users if _shares_memory(user) and user.args[0] is node]
    return found


def _writes_behind(value: fx.Node) -> set[fx.Node]:
    """The nodes that stand for the program's own writes, which end in `value`."""
    found, waiting = set(), [value]
    while waiting:
        node = waiting.pop()
        if node not in found and (node.target in _SCATTERS or _is_update(node) or is_view(node)):
            found.add(node)
            waiting += node.args[: 2 if node.target in _SCATTERS else 1]
    return found


def write_in_place(graph: fx.Graph, saves_tensors: bool) -> None:
    """The copies back stay, and become copies from memory to itself."""
    copies = {node for node in graph.nodes if node.target is aten.copy_.default}
    writes = copies.union(*(_writes_behind(copy.args[1]) for copy in copies))
    places = {node: place for place, node in enumerate(graph.nodes)}
    changed: set[fx.Node] = set()
    for node in sorted((each for each in writes - copies if not is_view(each)), key=places.__getitem__):
        old, is_scatter = aliases(node.args[0]), node.target in _SCATTERS
        later = [(alias, user) for alias in old for user in alias.users if places.get(user, -1) > places[node]]
        is_read_later = not all(is_view(user) or (user in writes and user.args[0] is alias) for alias, user in later)
        reads_itself = not is_scatter and any(each in old for each in node.all_input_nodes[1:])
        if is_read_later or reads_itself or not _may_stand_in(node, writes, saves_tensors):
            continue
        if is_scatter:
            with graph.inserting_before(node):
                part = graph.call_function(_SCATTERS[node.target], (node.args[0], *node.args[2:]), node.kwargs)
                changed |= {part, graph.call_function(aten.copy_.default, (part, node.args[1]))}
            node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}
        else:
            twin = getattr(aten, f"{node.target.overloadpacket.__name__}_")
            node.target = getattr(twin, node.target._overloadname)
        changed.add(node)
    _trace_again(graph, changed)


def _trace_again(graph: fx.Graph, changed: set[fx.Node]) -> None:
    """What now shares an input's memory has that input's strides and offset, and so do its views."""
    for node in graph.nodes:
        if node in changed or (_shares_memory(node) and node.args[0] in changed):
            changed.add(node)
            args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
            if is_operator(node) and node.target._schema.is_mutable:
                value = args[0]
            else:
                with tree_leaves(args[0])[0].fake_mode:
                    value = node.target(*args, **kwargs)
            node.meta = {**node.meta, "val": value}


def _may_stand_in(node: fx.Node, writes: set[fx.Node], saves_tensors: bool) -> bool:
    """Whether the node's first operand will do for those that read its result."""
    readers = {user for alias in aliases(node) for user in alias.users} - writes
    if saves_tensors and any(reader.op == "output" for reader in readers):
        return False
    return not readers or str(value_of(node).stride()) == str(value_of(node.args[0]).stride())
