"""Compares ckptmgr with its peers and with the machine's limits, all in one run."""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

from benchmarks import (
    bounds,
    chart,
    cluster,
    extras,
    hosts,
    local,
    long_runs,
    planning,
    remote,
    report,
    scale,
    serving,
    sharded,
    trainer,
)
from benchmarks.measure import Results

TRIALS = [local.blocking, local.small_tensors, local.background, local.hundred_saves]
TRIALS += [local.growth, local.idle]
TRIALS += [remote.s3, remote.far_s3, remote.frozen, sharded.sharded, local.listing]
TRIALS += [long_runs.long_runs, trainer.trainer, serving.serving, extras.extras]
TRIALS += [
    hosts.separate_hosts,
    hosts.stock_ddp,
    cluster.cluster,
    bounds.memory_bounds,
    bounds.agreement,
    bounds.plain_data,
    bounds.buffers,
    bounds.transitions,
]
TRIALS += [planning.planners, scale.coordinators]
SECTIONS = {trial.__name__: trial for trial in TRIALS}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", help=f"some of {', '.join(SECTIONS)}; by default, all")
parser.add_argument("--repeats", type=int, default=5)
parser.add_argument(
    "--directory", type=Path, default=Path("runs/bench"), help="on the disk to test"
)
args = parser.parse_args()
if unknown := set(args.sections) - set(SECTIONS):
    parser.error(f"there is no section {unknown.pop()}")

warnings.simplefilter("ignore")  # the peers', about running without a process group
args.directory.mkdir(parents=True, exist_ok=True)
results = Results()
for section in args.sections or SECTIONS:
    print(f"Running {section}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=args.directory) as root:
        SECTIONS[section](results, Path(root).resolve(), args.repeats)
    (args.directory / "results.md").write_text(report.markdown(results) + "\n")
print(report.markdown(results))
chart.draw(results, args.directory / "results.png")
