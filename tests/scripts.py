"""Runs a script in a process of its own, without the seconds that importing torch takes."""

import atexit
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.distributed.launch import CONTEXT


def _main(script, cwd, environment):
    for descriptor, name in enumerate(["stdout", "stderr"], 1):
        os.dup2(os.open(script.with_name(name), os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    sys.argv[:] = [str(script)]
    multiprocessing.set_start_method(None, force=True)
    runpy.run_path(str(script), run_name="__main__")
    atexit._run_exitfuncs()  # which multiprocessing leaves out


def run_script(code, cwd):
    """Return its exit status and what it has printed, as `subprocess.run` does."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(code)
        process = CONTEXT.Process(target=_main, args=(script, cwd, dict(os.environ)))
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        stdout = script.with_name("stdout").read_text()
        stderr = script.with_name("stderr").read_text()
    return subprocess.CompletedProcess(script, process.exitcode, stdout, stderr)
