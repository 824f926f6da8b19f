import pytest
from hypothesis import settings

settings.register_profile("plait", derandomize=True, deadline=None, database=None)
settings.load_profile("plait")


@pytest.fixture(params=["shm", "tcp"])
def link(request):
    """The environment that selects each kind of link between processes."""
    return {"PLAIT_TRANSPORT": request.param}
