"""The one way in which torch's functions and settings are replaced for a while."""

import types

import pytest
import torch

from parity_runner.worker.base.patching import setting, wrapping


def doubled(original, *args, **kwargs):
    return 2 * original(*args, **kwargs)


def test_a_builtin_and_a_method_are_wrapped_and_put_back_after_an_error():
    before = torch.ones, torch.nn.Identity.forward
    in_torch, in_class = wrapping(torch, {"ones": doubled}), wrapping(torch.nn.Identity, {"forward": doubled})
    with pytest.raises(KeyError), in_torch, in_class:
        assert torch.nn.Identity()(torch.ones(())) == 4
        raise KeyError
    assert (torch.ones, torch.nn.Identity.forward) == before


def test_a_name_that_the_release_lacks_is_skipped():
    owner = types.SimpleNamespace()
    with wrapping(owner, {"absent": doubled}), wrapping(None, {"absent": doubled}):
        assert not vars(owner)


def test_torch_does_not_cache_a_stand_in_among_its_factories():
    from torch.utils._device import _device_constructors

    _device_constructors.cache_clear()
    with wrapping(torch, {"randn": doubled}), torch.device("meta"):
        torch.empty(1)
    with torch.device("meta"):
        assert torch.randn(1).is_meta


def test_a_setting_is_put_back_after_an_error():
    with pytest.raises(KeyError), setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64):
        assert torch.ones(1).dtype == torch.float64
        raise KeyError
    assert torch.get_default_dtype() == torch.float32
