"""What scikit-learn keeps per process. Its notebooks are in cases/frames-and-estimators.txt."""

import contextlib

import pytest

from gpucells.isolation.estimators import Estimators
from gpucells.patching.patches import Patches


def test_blas_gets_its_threads_back_when_the_last_of_two_fits_ends():
    parallel = pytest.importorskip("sklearn.utils.parallel")
    threadpoolctl = pytest.importorskip("threadpoolctl")

    def threads():
        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}

    with threadpoolctl.threadpool_limits(2, "blas"), contextlib.ExitStack() as cleanup:
        cleanup.callback((patches := Patches()).undo)
        Estimators(patches)
        first, second = contextlib.ExitStack(), contextlib.ExitStack()
        for fit in (first, second):
            fit.enter_context(parallel._get_threadpool_controller().limit(limits=1, user_api="blas"))

        first.close()
        assert threads() == {1}
        second.close()
        assert threads() == {2}
