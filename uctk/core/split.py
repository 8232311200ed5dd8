"""Where a model's graph divides into the part that runs once and the part that runs in each pass."""

import onnx

_REARRANGEMENTS = ("Reshape", "SpaceToDepth")


def dependants(graph: onnx.GraphProto, name: str) -> set[str]:
    """All tensors that depend on this one, or on its shape."""
    reached = {name}
    for node in graph.node:
        if reached.intersection(node.input):
            reached.update(node.output)
    return reached


def find_split(graph: onnx.GraphProto) -> tuple[str, ...]:
    """The shared tensors from which all passes can be worked out, without going back to the image."""
    producers = {name: node for node in graph.node for name in node.output}
    repeated = dependants(graph, "dropout")
    shared = {"image"}
    split: set[str] = set()
    for node in graph.node:
        if repeated.isdisjoint(node.output):
            if node.op_type != "Shape" and shared.intersection(node.input):
                shared.update(node.output)
            continue
        for name in shared.intersection(node.input) & producers.keys():
            while producers[name].op_type in _REARRANGEMENTS and producers[name].input[0] in producers:
                name = producers[name].input[0]
            # The shared half of a split convolution is larger than the map that it is made from.
            if node.op_type == "Add" and producers[name].op_type == "Conv":
                name = producers[name].input[0]
            split.add(name)
    return tuple(sorted(split - {"image"}))
