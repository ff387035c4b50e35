"""One suite, three devices."""

import pytest

from tests.contract.rigs import make_rig

REAL = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", "simulated", REAL])
def rig(request):
    yield from make_rig(request)


@pytest.fixture(params=["simulated", REAL])
def gpu(request):
    yield from make_rig(request)
