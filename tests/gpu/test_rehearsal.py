"""Runs the tests of this folder on the fake GPUs, in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(
    torch.cuda.is_available() or not torch.version.cuda,
    reason="the fake GPUs need a CUDA build of torch, and no real GPU",
)
def test_all_pass_on_the_fake_gpus():
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).parent],
        env={**os.environ, "OXCART_FAKE_CUDA": "1"},
        check=True,
    )
