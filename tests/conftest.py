import shutil

import pytest

from gemmpick.autotuner.devices import find_devices
from gemmpick.gemm.errors import GemmpickError


def pytest_collection_modifyitems(items):
    missing = {}
    try:
        find_devices()
    except GemmpickError as error:
        missing["gpu"] = str(error)
    if not shutil.which("nvcc"):
        missing["nvcc"] = "nvcc is not on PATH"
    for item in items:
        for marker, reason in missing.items():
            if item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=f"{item.name}: {reason}"))
