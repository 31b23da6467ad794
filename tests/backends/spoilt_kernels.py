"""Plants a fault in one kernel of a device, be that the stand-in or a real GPU."""

import os

import torch
from host_memory import overload

_library = torch.library.Library("aten", "IMPL")


def _key():
    return "PrivateUse1" if hasattr(torch, "sim") else "CUDA"


def replace(name, kernel):
    _library.impl(name, kernel, _key(), allow_override=True)


def spoil(name, change):
    """`change` alters the op's first result, unless the variable FIXED is set."""
    key = _key()
    healthy = torch.library.get_kernel(overload(name), key)

    def kernel(keys, *args, **kwargs):
        results = healthy.call_boxed(keys, *args, **kwargs)
        if os.environ.get("FIXED"):
            return results
        return (change(results[0]), *results[1:]) if isinstance(results, tuple) else change(results)

    _library.impl(name, kernel, key, with_keyset=True, allow_override=True)
