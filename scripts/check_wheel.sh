#!/usr/bin/env bash
# Builds the wheel, installs it in a new environment outside the checkout, and saves and resumes.
set -euo pipefail
python=$1 torch=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$python" -m build --outdir "$work/dist" >"$work/build.log" 2>&1 || { cat "$work/build.log"; exit 1; }
"$python" -m venv "$work/env"
cd "$work"
env/bin/python -m pip install --quiet --no-compile "$torch"
env/bin/python -m pip install --quiet --no-compile dist/*.whl
env/bin/python - <<'PY'
from pathlib import Path

import torch

import ckptmgr

home = Path(ckptmgr.__file__).resolve().parent
assert home.is_relative_to(Path.cwd().resolve()) and (home / "py.typed").exists(), home
saved, resumed = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
ckptmgr.CheckpointManager("run", model=saved).save(0)
assert ckptmgr.CheckpointManager("run", model=resumed).resume() == 1
assert torch.equal(saved.weight, resumed.weight)
print(f"The wheel of ckptmgr {ckptmgr.__version__} saves and resumes.")
PY
