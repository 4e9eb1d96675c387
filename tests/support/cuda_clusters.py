"""Embedded clusters with the `cuda` back end: on the stand-in device, or on a real GPU."""

import os
from unittest import mock

import pytest

import grainflow as gf
import standin_device
from grainflow_gpuworker.host import visibility


def standin_environment(folder, **machine):
    """Skips the test where the stand-in cannot run. The variable keeps a real host's choice of GPUs out."""
    if reason := standin_device.unavailable_reason():
        pytest.skip(reason)
    environment = standin_device.environment(folder, **machine)
    every_card = ",".join(map(str, range(len(machine.get("cards", [None])))))
    return environment | {"CUDA_VISIBLE_DEVICES": every_card, "CUDA_DEVICE_ORDER": "FASTEST_FIRST"}


def standin_cluster(folder, workers=None, *, device="auto", **machine):
    with mock.patch.dict(os.environ, standin_environment(folder, **machine)):
        return gf.LocalCluster(workers, device=device)


def gpu_cluster(workers=None):
    """Skips the test without a GPU. With one that does not work, it fails."""
    if not visibility.any_gpu_is_visible():
        pytest.skip("no GPU is visible")
    return gf.LocalCluster(workers, device="cuda")
