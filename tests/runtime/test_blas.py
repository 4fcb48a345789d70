"""The bundled OpenBLAS libraries still export the symbols that limit their threads."""

import sys

import pytest

from ketlab.runtime.blas import _load_openblas, disable_scipy_blas_threads


@pytest.mark.skipif(sys.platform != "linux", reason="other wheels may use another BLAS")
def test_openblas_thread_controls_are_found():
    assert _load_openblas() is not None
    assert disable_scipy_blas_threads()
