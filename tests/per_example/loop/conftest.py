import pytest

from tests.support import control_flow


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def either_control_flow(request):
    with control_flow(request.param):
        yield request.param


@pytest.fixture
def v1_control_flow():
    with control_flow(1):
        yield
