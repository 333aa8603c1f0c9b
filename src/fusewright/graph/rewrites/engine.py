"""Rebuilding a graph from its inputs forward, while rules replace tensors and equal ones merge."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from fusewright.graph import primitives as p
from fusewright.graph.ops import reshape
from fusewright.graph.tensor import Graph, Tensor, consumers, originating_from, topological_order

# Takes a tensor whose inputs are already rewritten. Returns its replacement, or None.
Rule: TypeAlias = Callable[[Tensor], Tensor | None]

_COMPARED_BY_CONTENTS = 1024  # Elements. Larger constants are equal only if they are one array.


class Rewriter:
    """`order` is the graph as the last pass left it. While a rule runs, `visiting` is the tensor
    of `order` that its argument was rebuilt from."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._original = topological_order(graph.results)
        self._became = {tensor: tensor for tensor in self._original}
        self._uses: Counter[Tensor] = Counter()
        self._known: dict[Hashable, Tensor] = {}
        self._interned: dict[Tensor, Tensor] = {}
        self.order, self.results = self._original, graph.results
        self.visiting: Tensor
        self.apply(_reshape_last, copy=True)

    def contains(self, *kinds: type[p.Primitive]) -> bool:
        return any(isinstance(tensor.op, kinds) for tensor in self.order)

    def is_private(self, tensor: Tensor) -> bool:
        """Whether a rewritten tensor has one user, so that it goes away with that user."""
        return self._uses[tensor] <= 1

    def apply(self, rule: Rule, copy: bool = False) -> None:
        uses = Counter(self.results)
        uses.update(source for tensor in self.order for source in dict.fromkeys(tensor.inputs))
        self._uses, self._known, self._interned = Counter(), {}, {}
        new: dict[Tensor, Tensor] = {}
        for tensor in self.order:
            rebuilt = self.visiting = tensor
            if not isinstance(tensor.op, p.Input | p.Constant):
                inputs = [new[source] for source in tensor.inputs]
                if copy or any(a is not b for a, b in zip(inputs, tensor.inputs, strict=True)):
                    rebuilt = with_inputs(tensor, inputs)
                with originating_from(tensor.origin):
                    replacement = rule(rebuilt)
                rebuilt = rebuilt if replacement is None else replacement
            new[tensor] = self.intern(rebuilt)
            self._uses[new[tensor]] += uses[tensor]
        if any(old is not tensor for old, tensor in new.items()):
            self.results = [new[tensor] for tensor in self.results]
            self.order = topological_order(self.results)
            self._became = {first: new[t] for first, t in self._became.items() if t in new}

    def finish(self) -> Graph:
        self._keep_origins()
        graph, results = self._graph, iter(self.results)
        outputs = {name: next(results) for name in graph.outputs}
        state = {name: (old, next(results)) for name, (old, _) in graph.state.items()}
        return Graph(graph.inputs, outputs, state)

    def intern(self, root: Tensor) -> Tensor:
        """The first tensor of this pass that computes the same as `root`."""
        interned, stack = self._interned, [root]
        while stack:
            tensor = stack[-1]
            if waiting := [source for source in tensor.inputs if source not in interned]:
                stack += waiting
                continue
            stack.pop()
            if tensor not in interned:
                inputs = [interned[source] for source in tensor.inputs]
                is_same = all(a is b for a, b in zip(inputs, tensor.inputs, strict=True))
                fresh = tensor if is_same else with_inputs(tensor, inputs)
                first = interned[tensor] = self._known.setdefault(_key(fresh), fresh)
                interned[first] = first
        return interned[root]

    def _keep_origins(self) -> None:
        """Credit each operator that vanished to the tensor that took over its work."""
        alive = {tensor for tensor in self.order if not isinstance(tensor.op, p.Input | p.Constant)}
        seen = {"", *(origin for tensor in alive for origin in tensor.origins)}
        users = consumers(self._original)
        homes: dict[Tensor, Tensor] = {}
        for tensor in reversed(self._original):
            options = [self._became.get(tensor), *(homes.get(user) for user in users[tensor])]
            for option in reversed(options):
                if option is not None and option in alive:
                    homes[tensor] = option
        absorbed: dict[Tensor, list[str]] = {}
        for tensor in self._original:
            for origin in tensor.origins if tensor in homes and tensor.data is None else ():
                if origin not in seen:
                    seen.add(origin)
                    absorbed.setdefault(homes[tensor], []).append(origin)
        for home, origins in absorbed.items():
            home.absorbed = (*origins, *home.absorbed)


def with_inputs(tensor: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    copy = Tensor(tensor.op, inputs, tensor.shape, tensor.dtype)
    copy.origin, copy.absorbed = tensor.origin, tensor.absorbed
    return copy


def _key(tensor: Tensor) -> Hashable:
    op = tensor.op
    if isinstance(op, p.Constant):
        is_small = op.data.size <= _COMPARED_BY_CONTENTS
        return (op.data.tobytes(), op.data.shape, op.data.dtype) if is_small else id(op.data)
    if isinstance(op, p.Input) or type(op).__module__ != p.__name__:  # A user's kernel, say.
        return ("tensor", id(tensor))
    return (op, repr(tensor.shape), tensor.dtype, *map(id, tensor.inputs))


def _reshape_last(tensor: Tensor) -> Tensor | None:
    """Move reshapes after functions of one tensor, where they meet and cancel."""
    if isinstance(tensor.op, p.Reshape):
        return reshape(tensor.inputs[0], tensor.shape)
    if isinstance(tensor.op, p.Map) and len(tensor.inputs) == 1:
        [view] = tensor.inputs
        if isinstance(view.op, p.Reshape) and repr(view.size) == repr(tensor.size):
            [x] = view.inputs
            return reshape(Tensor(tensor.op, [x], x.shape, tensor.dtype), tensor.shape)
    return None
