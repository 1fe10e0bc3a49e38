import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the suite runs on every core already


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No test sees or changes the user's own runs."""
    monkeypatch.setenv("ACTLAB_HOME", str(tmp_path / "home"))
    return tmp_path / "home"
