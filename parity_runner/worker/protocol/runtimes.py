"""What runs a program of `torch.export`'s. Reproducers copy these functions, so each imports all it needs."""

from __future__ import annotations

from typing import Any


def with_torch(exported: Any, device: Any) -> Any:
    return exported.module()


def with_aot_inductor(exported: Any, device: Any) -> Any:
    import tempfile

    from torch._inductor import aoti_compile_and_package, aoti_load_package

    with tempfile.TemporaryDirectory() as folder:
        return aoti_load_package(aoti_compile_and_package(exported, package_path=f"{folder}/model.pt2"))


def with_onnxruntime(exported: Any, device: Any) -> Any:
    import onnxruntime
    import torch
    from torch.utils._pytree import tree_leaves, tree_unflatten

    provider = f"{device.type.upper()}ExecutionProvider"
    if provider not in onnxruntime.get_available_providers():  # it would fall back to the CPU
        raise RuntimeError(f"This build of ONNX Runtime has no {provider}.")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    program: Any = torch.onnx.export(exported, verbose=False)
    program.initialize_inference_session(
        lambda model: onnxruntime.InferenceSession(model, options, providers=[provider])
    )
    outputs = [spec.arg for spec in exported.graph_signature.output_specs if spec.kind.name == "USER_OUTPUT"]

    def run(*args: Any, **kwargs: Any) -> Any:
        # ONNX takes and gives flat lists of tensors. An output of None has no name, and no place there.
        results = iter(program(*filter(torch.is_tensor, tree_leaves((args, kwargs)))))
        leaves = [next(results).to(device) if each.name else None for each in outputs]
        return tree_unflatten(leaves, exported.call_spec.out_spec)

    return run
