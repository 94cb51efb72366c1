import gc
import re
import shutil

import pytest
from hypothesis import settings

from gemmpick.autotuner.registry.datasets import (
    REFERENCE_TIMINGS,
    TRAINING_DATA,
    read_measurements,
    read_timings,
)
from gemmpick.autotuner.timing.devices import find_devices
from gemmpick.backends import BACKENDS
from gemmpick.gemm.errors import GemmpickError
from gemmpick.model.picking.installed import is_installed
from gemmpick.workflows.featurise import feature_table

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    missing = {}
    try:
        find_devices()
    except GemmpickError as error:
        missing["gpu"] = str(error)
    for marker, program in {"nvcc": "nvcc", "chromium": "chromedriver", "slurm": "slurmctld"}.items():
        if not shutil.which(program):
            missing[marker] = f"{program} is not on PATH"
    has_tile = is_installed(BACKENDS["tile"])
    for item in items:
        if item.get_closest_marker("gpu") and not has_tile and re.search(r"\btile(\b|_\d)", item.name):
            item.add_marker(pytest.mark.skip(reason=f"{item.name}: the `tile` extra is not installed"))
        for marker, reason in missing.items():
            if item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=f"{item.name}: {reason}"))


def pytest_runtest_call(item):
    if item.get_closest_marker("gpu"):
        gc.collect()  # freeing an earlier test's CUDA graph during a capture would spoil the capture


@pytest.fixture(scope="session")
def reference_timings():
    return read_timings(REFERENCE_TIMINGS)


@pytest.fixture(scope="session")
def training_data():
    return read_measurements([TRAINING_DATA])


@pytest.fixture(scope="session")
def small_table(training_data):
    """The features of 120 of the shipped problems."""
    problems = set(training_data["problem"].unique()[-120:])
    return feature_table(training_data[training_data["problem"].isin(problems)])[0]
