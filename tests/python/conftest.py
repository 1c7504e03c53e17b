import kiln
import pytest


@pytest.fixture(params=["cpu", "cuda"])
def device(request: pytest.FixtureRequest) -> str:
    """Runs a test on each device."""
    if request.param == "cuda" and kiln.cuda_device_count() == 0:
        pytest.skip("needs a GPU")
    return str(request.param)
