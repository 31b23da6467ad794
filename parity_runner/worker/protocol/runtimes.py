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
    # It has one switch for TF32, which is on by default.
    allows_tf32 = torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32
    settings = {"device_id": device.index or 0, "use_tf32": int(allows_tf32)} if device.type == "cuda" else {}

    def start(model: Any) -> Any:
        session = onnxruntime.InferenceSession(model, options, providers=[(provider, settings)])
        if provider not in session.get_providers():
            raise RuntimeError(f"ONNX Runtime could not start its {provider}, and fell back to the CPU.")
        session.disable_fallback()
        return session

    program.initialize_inference_session(start)
    outputs = [spec.arg for spec in exported.graph_signature.output_specs if spec.kind.name == "USER_OUTPUT"]

    def run(*args: Any, **kwargs: Any) -> Any:
        # ONNX takes and gives flat lists of tensors. An output of None has no name, and no place there.
        results = iter(program(*filter(torch.is_tensor, tree_leaves((args, kwargs)))))
        leaves = [next(results).to(device) if each.name else None for each in outputs]
        return tree_unflatten(leaves, exported.call_spec.out_spec)

    return run
