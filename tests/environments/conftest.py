import os
from unittest import mock

import pytest

from wheel_folder import WheelFolder


@pytest.fixture(scope="session")
def wheels(tmp_path_factory):
    return WheelFolder(tmp_path_factory.mktemp("wheels"))


@pytest.fixture
def offline(wheels, tmp_path):
    """This process and its children find packages only in the wheel folder, and keep environments in `tmp_path`."""
    with mock.patch.dict(os.environ, wheels.variables | {"GRAINFLOW_ENV_DIR": str(tmp_path / "envs")}):
        yield
