import os
from unittest import mock

import pytest
from accelerate.state import AcceleratorState


@pytest.fixture(autouse=True)
def _own_process_state():
    """A Trainer leaves settings in the environment and in accelerate's singletons."""
    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
