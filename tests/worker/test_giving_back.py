"""A worker's heap keeps its pages, but not after a request that took very many."""

import contextlib
import mmap
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from parity_runner.worker import requests
from parity_runner.worker.base import memory
from parity_runner.worker.protocol.messages import ListVersions


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(("megabytes", "is_given_back"), [(1, False), (600, True)])
def test_only_a_large_growth_is_given_back(megabytes, is_given_back):
    def taking_memory(handler):
        pages = mmap.mmap(-1, megabytes << 20, mmap.MAP_PRIVATE)  # fresh ones, whatever the heap has free
        return torch.frombuffer(pages, dtype=torch.uint8).fill_(1)

    session = SimpleNamespace(
        journal=mock.Mock(),
        switched=contextlib.nullcontext,
        with_weights_at_hand=taking_memory,
        has_large_model=False,
    )
    with mock.patch.object(memory, "give_back") as give_back:
        requests.answer(session, ListVersions())
    assert give_back.called == is_given_back
