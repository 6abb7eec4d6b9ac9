"""What `oxcart doctor` finds out about this installation and host."""

import logging
import os
import platform
import resource
import tempfile
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np

import oxcart
from oxcart import _core
from oxcart._calls import tokens
from oxcart._cli.findings import Finding
from oxcart._cpus import cpu_count
from oxcart._optional import has_torch

_FEW_DESCRIPTORS = 1024
_OLDEST_TORCH = "2.11"


def check_host(timeout: float) -> Iterator[Finding]:
    build = _core.build_info()
    protocol = build["protocol_version"]
    yield Finding("ok", "oxcart", f"{oxcart.__version__}, protocol {protocol}")
    yield Finding("ok", "location", str(Path(oxcart.__file__).parent))
    cores = cpu_count()
    system = f"{platform.system()} {platform.release()} on {platform.machine()}, {cores} cores"
    yield Finding("ok", "python", f"{platform.python_version()}, {system}")
    libraries = f"libuv {build['libuv_version']}, OpenSSL {build['openssl_version']}"
    yield Finding("ok", "libraries", libraries)
    yield from _torch(build["cuda_kernels"])
    yield _shared_memory(timeout)
    yield from _memory_limits()
    yield _descriptors()
    yield _own_token()


def _torch(has_kernels: bool) -> Iterator[Finding]:
    if not has_torch():
        yield Finding("ok", "torch", "not installed, so tensors arrive as NumPy arrays")
        return
    import torch

    text = f"{torch.__version__}, CUDA {torch.version.cuda or 'none'}"
    if torch.__version__ < _OLDEST_TORCH:
        yield Finding("warn", "torch", text, f"Tensors need torch {_OLDEST_TORCH} or later.")
    else:
        yield Finding("ok", "torch", text)
    yield _kernels(has_kernels, torch.cuda.device_count())


def _kernels(are_built: bool, devices: int) -> Finding:
    text = f"{'built' if are_built else 'not built'}; torch finds {devices} CUDA devices"
    if are_built or not devices:
        return Finding("ok", "CUDA kernels", text)
    advice = "Padding on a GPU is slower without them. Reinstall with nvcc on the PATH."
    return Finding("warn", "CUDA kernels", text, advice)


def _shared_memory(timeout: float) -> Finding:
    """Links two peers, since a sandbox may refuse what no limit shows."""
    warnings = BufferingHandler(capacity=100)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("oxcart.links").addHandler(warnings)
    token = os.urandom(16).hex()
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            oxcart.Peer("server", token=token) as server,
            oxcart.Peer("client", token=token, timeout=timeout) as client,
        ):
            server.define("echo", lambda array: array)
            client.connect(server.listen(f"unix://{folder}/socket"))
            client.call("server", "echo", np.ones(1 << 15))
            transport = client.stats()["links"]["server"]["transport"]
    except (oxcart.Error, OSError, ValueError) as error:
        return Finding("FAIL", "shared memory", f"two peers could not link: {error}")
    finally:
        logging.getLogger("oxcart.links").removeHandler(warnings)
    if transport == "shm":
        return Finding("ok", "shared memory", "works, and needs no room in /dev/shm")
    why = warnings.buffer[0].getMessage() if warnings.buffer else "it was not offered"
    return Finding("warn", "shared memory", why, "Links within this host will use sockets.")


def _memory_limits() -> Iterator[Finding]:
    arena = oxcart.Limits().max_shared_bytes
    limits = {"-v": resource.RLIMIT_AS, "-f": resource.RLIMIT_FSIZE}
    found = {flag: resource.getrlimit(limit)[0] for flag, limit in limits.items()}
    found = {flag: value for flag, value in found.items() if value != resource.RLIM_INFINITY}
    if not found:
        yield Finding("ok", "memory limits", "none on address space or file size")
    for flag, value in found.items():
        advice = f"A link maps max_shared_bytes up to three times, {arena >> 20} MiB by default."
        yield Finding("warn", "memory limits", f"ulimit {flag} is {value >> 20} MiB", advice)


def _descriptors() -> Finding:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    text = f"{soft}, which can be raised to {hard}; a link takes one to three"
    if soft > _FEW_DESCRIPTORS:
        return Finding("ok", "descriptors", text)
    return Finding("warn", "descriptors", text, "For hundreds of links, raise `ulimit -n`.")


def _own_token() -> Finding:
    try:
        is_set = bool(tokens.resolve(None))
    except ValueError as error:
        return Finding("FAIL", "token", str(error))
    return Finding("ok", "token", f"OXCART_TOKEN is {'set' if is_set else 'not set'}")
