"""`torch.compile` for the stand-in. It runs the traced ops, under the rules of Inductor's CUDA graphs."""

import weakref

import torch

_compile_for_others = torch._TorchCompileInductorWrapper.__call__


class Graphs:
    """A compiled call that finds no backward pass pending takes back the memory of all earlier outputs."""

    def __init__(self):
        self._outputs, self._generation, self._awaits_backward = [], None, False

    @property
    def current_node(self):
        return self

    def path_live_weakrefs(self):
        return [output for output in self._outputs if output() is not None]

    def _run(self, graph, inputs, phase):
        from torch._dynamo.mutation_guard import GenerationTracker

        if phase != "backward" and self._generation != GenerationTracker.generation:
            self._generation = GenerationTracker.generation
            if not self._awaits_backward:
                self._overwrite_outputs()
        self._awaits_backward = phase == "forward" or (phase == "inference" and self._awaits_backward)
        given = {each.untyped_storage().data_ptr() for each in inputs if torch.is_tensor(each)}
        outputs = graph(*inputs)
        made = (t for t in outputs if torch.is_tensor(t) and t.is_floating_point() and not t.is_cpu)
        storages = (tensor.untyped_storage() for tensor in made)
        self._outputs += [weakref.ref(each) for each in storages if each.data_ptr() not in given]
        return outputs

    def _overwrite_outputs(self):
        for storage in filter(None, (output() for output in self._outputs)):
            storage.memory.fill_(255)  # a NaN in every dtype
        self._outputs = []

    def shutdown(self):
        self._outputs = []


def _graphs_of(device):
    from torch._inductor.cudagraph_trees import get_container

    container = get_container(device.index)
    container.tree_manager = container.tree_manager or Graphs()
    return container.tree_manager


def _compile(wrapper, module, inputs, **options):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    device = next((each.device for each in inputs if torch.is_tensor(each) and not each.is_cpu), None)
    if device is None:
        return _compile_for_others(wrapper, module, inputs, **options)

    def compiler(phase):
        def compile_graph(graph, examples):
            if not wrapper.config.get("triton.cudagraphs"):
                return make_boxed_func(graph.forward)
            return make_boxed_func(lambda *given: _graphs_of(device)._run(graph, given, phase))

        return compile_graph

    names = {"fw_compiler": "forward", "bw_compiler": "backward", "inference_compiler": "inference"}
    return aot_autograd(**{name: compiler(phase) for name, phase in names.items()})(module, inputs)


torch._TorchCompileInductorWrapper.__call__ = _compile
