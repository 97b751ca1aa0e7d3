"""Real mounts, in a namespace of their own that ends with the process."""

import errno
import shutil
import subprocess
import sys

import pytest

from tests.helpers import REPO

pytestmark = pytest.mark.slow

UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]
PRELUDE = """
import os, subprocess, sys, ckptmgr
from tests.helpers import counting
root = sys.argv[1]
mount = lambda *arguments: subprocess.run(["mount", *arguments, root], check=True)
"""


def on_own_mount(directory, code):
    probe = [*UNSHARE, "mount", "-t", "tmpfs", "none", directory]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this system does not let a user mount in a namespace")
    command = [*UNSHARE, sys.executable, "-c", PRELUDE + code, directory]
    result = subprocess.run(command, cwd=REPO, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.mark.parametrize(
    ("harm", "cure", "code"),
    [("size=16m", "size=64m", errno.ENOSPC), ("ro", "rw", errno.EROFS)],
    ids=["full", "read-only"],
)
def test_the_errno_and_path_are_reported_and_nothing_is_lost(tmp_path, harm, cure, code):
    script = f"""
mount("-t", "tmpfs", "none")
manager, box = counting(root, 2_500_000, keep=ckptmgr.Keep(last=1))
manager.save(0)
mount("-o", "remount,{harm}")
try:
    manager.save(1)
except ckptmgr.StorageError as error:
    print(error.errno, root + "/checkpoint-1.pth" in str(error))
print(manager.resume(), os.listdir(root))
mount("-o", "remount,{cure}")
manager.save(1)
print(os.listdir(root))
"""
    expected = [f"{code} True", "1 ['checkpoint-0.pth']", "['checkpoint-1.pth']"]
    assert on_own_mount(tmp_path, script) == expected


def test_a_mount_without_direct_io_or_fallocate_works(tmp_path):
    script = """
mount("-t", "ramfs", "none")
counting(root, 2_500_000)[0].save(0)
print(counting(root, 2_500_000)[0].resume())
"""
    assert on_own_mount(tmp_path, script) == ["1"]
