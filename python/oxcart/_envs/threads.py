"""Keeps workers within their share of the CPUs, which are shared out by process."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from oxcart._cpus import cpu_count
from oxcart._optional import extra

# OpenBLAS, MKL, BLIS, numexpr and torch follow OpenMP's, unless they are given their own.
_OPENMP = "OMP_NUM_THREADS"
_OPENCV = "OPENCV_FOR_THREADS_NUM"
_NUMBA = "NUMBA_NUM_THREADS"
_BLAS = "OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS"
_NUMEXPR = "NUMEXPR_NUM_THREADS", "NUMEXPR_MAX_THREADS"


def may_spin(workers: int) -> bool:
    """A spinning worker yields its core to other threads, but it still uses up a CPU quota."""
    cpus = cpu_count()
    return workers < cpus or cpus == len(os.sched_getaffinity(0))


def thread_variables() -> dict[str, str]:
    """One thread for each library that the user has not given a number. They read it on loading."""
    names = _OPENMP, _OPENCV, _NUMBA, "POLARS_MAX_THREADS", "RAYON_NUM_THREADS"
    return {name: "1" for name in names if not _any_set(name)}


@contextmanager
def limit_loaded_libraries() -> Iterator[None]:
    """Sets limits for forks to inherit. Setting them in a fork would restart OpenBLAS's threads."""
    with extra("envs"):
        from threadpoolctl import threadpool_limits

    with ExitStack() as stack:
        blas = None if _any_set(_OPENMP, *_BLAS) else 1
        stack.enter_context(threadpool_limits({"openmp": 1, "blas": blas}))
        if (cv2 := sys.modules.get("cv2")) and not _any_set(_OPENCV):
            stack.callback(cv2.setNumThreads, cv2.getNumThreads())
            cv2.setNumThreads(1)
        if (numexpr := sys.modules.get("numexpr")) and not _any_set(_OPENMP, *_NUMEXPR):
            stack.callback(numexpr.set_num_threads, numexpr.set_num_threads(1))
        yield


def limit_later_libraries() -> None:
    """In a fork, limits torch, which keeps its own count, and the libraries that load later."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads do not exist in a fork.
    variables = thread_variables()
    if "numba" in sys.modules:  # It refuses a change, once it has started its threads.
        variables.pop(_NUMBA, None)
    os.environ.update(variables)


def _any_set(*names: str) -> bool:
    return any(os.environ.get(name, "").strip() for name in names)
