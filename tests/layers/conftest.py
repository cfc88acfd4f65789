import pytest

from tfsafeops._tf import devices


@pytest.fixture
def on_a_gpu(monkeypatch):
    """The layers build what they would for a GPU."""
    monkeypatch.setattr(devices, "building_for_gpu", lambda: True)


@pytest.fixture(params=["cpu", "gpu"])
def device(request, monkeypatch):
    """The layers build the loops of each kind of device in turn, and never cuDNN."""
    monkeypatch.setattr(devices, "building_for_gpu", lambda: request.param == "gpu")
    monkeypatch.setattr("tfsafeops._recurrence.cudnn.fits", lambda *_: False)
    return request.param
