import os
from pathlib import Path

import pytest

# Tests run side by side, and small tensors gain nothing from threads. Commands that they start inherit these.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Indexes of the tests' datasets stay out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("THINKWORLD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def samples():
    """The folder of real recordings and model files, which are not part of the repository."""
    if not os.environ.get("THINKWORLD_SAMPLES"):
        pytest.skip("THINKWORLD_SAMPLES is not set")
    return Path(os.environ["THINKWORLD_SAMPLES"]).resolve()
