"""CUDA graphs on a CPU: capturing changes no tensor, and a replay repeats the same operations on the same tensors."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hf_cqsa.hybrid.replay.recording import Recording


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read values on the host"
        kwargs = kwargs or {}
        with self:
            if (decomposed := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return decomposed
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        results = kwargs.get("out", args[0]) if operator._schema.is_mutable else operator(*args, **kwargs)
        # Aliases, so that a later change of a tensor's shape does not reach back.
        frozen = tree_map_only(torch.Tensor, torch.ops.aten.alias, (args, kwargs, results))
        self.operations.append((operator, *frozen))
        return results

    def capture_end(self):
        self.__exit__(None, None, None)

    def replay(self):
        for operator, args, kwargs, results in self.operations:
            for result, value in zip(tree_leaves(results), tree_leaves(operator(*args, **kwargs)), strict=True):
                if torch.is_tensor(result) and result.data_ptr() != value.data_ptr():
                    result.copy_(value)


class SimulatedRecording(Recording):
    def __init__(self, device, pool=None):
        self.graphs, self.gaps, self.nbytes, self.pool = [], [], 0, pool

    def capture(self, function):
        self._begin()
        try:
            return function()
        finally:
            self.graphs[-1].capture_end()

    def side_by_side(self, first, second):
        return first(), second()

    def _begin(self):
        self.graphs.append(Graph().__enter__())
