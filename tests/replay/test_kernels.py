"""The array versions of vLLM's Triton kernels write exactly what the kernels write. matrix.py proves every one."""

import pytest

from tests.support import NEWEST, in_matrix
from tests.support.kernel_proofs import digests_with_an_array_version, prove_kernels


@pytest.mark.parametrize(("release", "runners"), [in_matrix("0.20.1", ["V1", "V2"]), (NEWEST, ["V2"])])
def test_each_kernel_that_runs_equals_its_array_version(session, tmp_path, release, runners):
    proven = prove_kernels(session, release, runners, tmp_path)
    assert len(proven) >= 10
    assert proven <= digests_with_an_array_version()
