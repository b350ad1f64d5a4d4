import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, settings

from headshear.jobs import preflight as foresight

from support import save_tiny

# Explaining a failure traces every line that torch runs, which takes many minutes.
PHASES = set(Phase) - {Phase.explain}
settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None, phases=PHASES)
settings.load_profile("quick")
# The models are so small that threads only get in each other's way.
torch.set_num_threads(1)
# On a CPU, MLX would call a C++ compiler for each activation function.
os.environ["MLX_DISABLE_COMPILE"] = "1"


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    """Keeps the tests, and the processes that they start, out of the user's caches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HEADSHEAR_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.delenv("LLAMA_CPP_DIR", raising=False)
        yield


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """Every job collects garbage, which would otherwise search all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("HEADSHEAR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny llama. Tests must not change it."""
    return save_tiny(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def data():
    """The folder of real corpora, LongBench rows and model configs."""
    folder = os.environ.get("HEADSHEAR_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("HEADSHEAR_TEST_DATA does not name the folder of evaluation data")
    return Path(folder)


@pytest.fixture(scope="session")
def checkout():
    """llama.cpp's source, for its converter."""
    folder = os.environ.get("HEADSHEAR_TEST_CONVERTER")
    if not folder or not Path(folder).is_dir():
        pytest.skip("HEADSHEAR_TEST_CONVERTER does not name a checkout of llama.cpp")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def _brief_default_chat():
    """Every tiny model has a chat template and never stops, so the whole default task would slow each command."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(foresight, "DEFAULT_CHAT", foresight.DEFAULT_CHAT | {"limit": 2, "max_new_tokens": 4})
        yield
