import gc
import os
import signal
import sys

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side

import pytest
from hypothesis import HealthCheck, settings

signal.signal(signal.SIGINT, signal.default_int_handler)  # under `pytest &` it is ignored, and the scripts respect that
pytest.register_assert_rewrite("helpers")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("exercises") and item.config.option.markexpr != "exercises":
        pytest.skip("takes minutes: run pytest -m exercises")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that torch and the peers imported


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # the scripts add the folder, which a later test must not see
