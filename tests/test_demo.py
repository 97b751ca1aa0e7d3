import os
import re
import subprocess
import sys

import pytest

from tests.deploy.models import needs_onnx, needs_torchscript
from tests.helpers import REPO
from tests.s3_server import BUCKET, KEY, SECRET
from tests.trials import in_soak


@pytest.mark.processes
@needs_onnx
@pytest.mark.parametrize("store", [in_soak("local"), "s3"])
@needs_torchscript
def test_a_killed_run_ends_as_an_unbroken_one(tmp_path, request, store):
    root, environment = str(tmp_path), dict(os.environ)
    if store == "s3":
        root = f"s3://{BUCKET}"
        environment["AWS_ENDPOINT_URL"] = request.getfixturevalue("s3_endpoint")
        environment |= {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    command = [sys.executable, REPO / "examples/demo.py", root]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"Resumed {root}/demo-" in result.stdout
    assert result.stdout.count(": equal") == 6
    assert re.findall(r"Exported \S+/(\S+), with error", result.stdout) == [
        "model.pt",
        "model.onnx",
    ]
    *_, trained, torchscript, onnx = re.findall(r"accuracy (\S+)", result.stdout)
    assert trained == torchscript == onnx
