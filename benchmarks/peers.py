"""Run the peer libraries that need a separate virtual environment, which `make bench` creates.

fastrvm and DISROPT's CVXOPT have no build for Python 3.15, and gglasso's Numba needs an older NumPy.
`time_in_worker` calls a function in a persistent worker process. The worker measures the time, which
therefore excludes the transfer of the arrays.
"""

import atexit
import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info


def get_peers_python():
    """Return the path of the peer environment's interpreter. Exit if it is missing."""
    python = Path(sys.prefix, "peers/bin/python")
    return (
        python
        if python.exists()
        else sys.exit("The peer environment is missing. Run `make .venv/has-peers`.")
    )


def fit_fastrvm(Phi, y, noise_std):
    """Fit `Phi` and `y` with fastrvm at a fixed `noise_std`, and return the prior variances γ."""
    from fastrvm._sparsebayes_bindings import Likelihood, SparseBayes

    fit = SparseBayes(
        likelihood=Likelihood.Gaussian,
        iterations=100_000,
        use_bias=False,
        fixed_noise=True,
        noise_std=noise_std,
    ).inference(Phi, y)
    support = np.ravel(fit["relevant_idx"]).astype(int)
    gamma = np.zeros(Phi.shape[1])
    # fastrvm returns the precisions divided by ‖φ‖⁴.
    gamma[support] = 1 / (np.ravel(fit["alpha"]) * (Phi[:, support] ** 2).sum(0) ** 2)
    return gamma


def fit_gglasso(covariance, block_size, penalty):
    """Return gglasso's precision matrix for `covariance`, with blocks of `block_size` and λ = `penalty`."""
    from gglasso.solver.functional_sgl_admm import ADMM_FSGL

    return ADMM_FSGL(covariance, penalty, block_size, np.eye(len(covariance)))[0]["Theta"]


def time_best_of_three(function, *inputs):
    """Return the minimum CPU time of `function(*inputs)`, and its result.

    A call under 0.2 s is dominated by cold caches, so it runs three times.
    """
    times = []
    while len(times) < 3 and sum(times[:1]) < 0.2:
        start_time = time.process_time()
        result = function(*inputs)
        times.append(time.process_time() - start_time)
    return min(times), result


def time_in_worker(function, *inputs):
    """Run `time_best_of_three(function, *inputs)` in the worker. `function` must be from this module."""
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "arrays.npz")
        process = _get_worker()
        np.savez(file, *inputs)
        print(function.__name__, file, file=process.stdin, flush=True)
        seconds = process.stdout.readline() or sys.exit(f"{function.__name__} failed.")
        with np.load(file) as arrays:
            return float(seconds), arrays["result"]


@cache
def _get_worker():
    """Return the worker process, which is started on the first call."""
    # fastrvm's bundled OpenBLAS misdetects recent processors, so select this process's kernels for it.
    architectures = [blas["architecture"] for blas in threadpool_info() if blas["internal_api"] == "openblas"]
    blas_environment = {"OPENBLAS_CORETYPE": architectures[0]} if architectures else {}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen(
        [get_peers_python(), "-W", "ignore", __file__], env=os.environ | blas_environment, **pipes
    )
    atexit.register(process.communicate)
    return process


if __name__ == "__main__":
    functions = {function.__name__: function for function in (fit_fastrvm, fit_gglasso)}
    for line in sys.stdin:
        name, file = line.rstrip("\n").split(" ", 1)
        with np.load(file) as arrays:
            inputs = [array if array.ndim else array.item() for array in arrays.values()]
        with contextlib.redirect_stdout(io.StringIO()):
            seconds, result = time_best_of_three(functions[name], *inputs)
        np.savez(file, result=result)
        print(seconds, flush=True)
