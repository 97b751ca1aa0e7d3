"""Test hosts, as network namespaces that a switch joins to each other and to nothing else."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.helpers import REPO

_INTERFACE = "eth0"
_SUBNET = "192.0.2"
_RANK_MAIN = """
import pickle, sys, pathlib, torch.distributed as dist
folder = pathlib.Path(sys.argv[1])
function, arguments = pickle.loads((folder / "job").read_bytes())
dist.init_process_group("gloo")
result = function(dist.get_rank(), *arguments)
(folder / str(dist.get_rank())).write_bytes(pickle.dumps(result))
dist.barrier()
dist.destroy_process_group()
"""


def _run(line):
    subprocess.run(line.split(), check=True, capture_output=True)


def can_make_hosts():
    """Tell whether iproute2 is there, and this process may make network namespaces."""
    if not (shutil.which("ip") and shutil.which("tc")):
        return False
    try:
        with hosts(1, 1e9):
            return True
    except subprocess.CalledProcessError:
        return False


@contextmanager
def hosts(count, bytes_per_s=None):
    """Yield the names of some hosts. Each has one link, which may be capped in both directions."""
    switch, *names = (f"ckptmgr-{os.getpid()}-{index}" for index in range(count + 1))
    with ExitStack() as stack:
        for name in (switch, *names):
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
            _run(f"ip -n {name} link set lo up")
        _run(f"ip -n {switch} link add name bridge0 up type bridge")
        for index, name in enumerate(names, 1):
            port = f"port{index}"
            _run(
                f"ip -n {switch} link add name {port} type veth peer name {_INTERFACE} netns {name}"
            )
            _run(f"ip -n {switch} link set {port} master bridge0 up")
            _run(f"ip -n {name} address add {_SUBNET}.{index}/24 dev {_INTERFACE}")
            _run(f"ip -n {name} link set {_INTERFACE} up")
            if bytes_per_s:
                cap = f"root tbf rate {8 * bytes_per_s:.0f}bit burst 256kb latency 200ms"
                _run(f"tc -n {switch} qdisc add dev {port} {cap}")
                _run(f"tc -n {name} qdisc add dev {_INTERFACE} {cap}")
        yield names


def traffic():
    """Return the bytes that this host has sent and received."""
    rows = (line.split() for line in Path("/proc/self/net/dev").read_text().splitlines())
    row = next(row for row in rows if row[0] == f"{_INTERFACE}:")
    return int(row[9]), int(row[1])


def launch_on(names, function, *arguments, limit_s=120):
    """Return `function(rank, *arguments)` of one rank on each host."""
    environment = os.environ | {
        "WORLD_SIZE": str(len(names)),
        "MASTER_ADDR": f"{_SUBNET}.1",
        "MASTER_PORT": "29500",
        "GLOO_SOCKET_IFNAME": _INTERFACE,
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(REPO),
    }
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        Path(folder, "job").write_bytes(pickle.dumps((function, arguments)))
        ranks = []
        for rank, name in enumerate(names):
            command = ["ip", "netns", "exec", name, sys.executable, "-c", _RANK_MAIN, folder]
            own = {"RANK": str(rank), "GROUP_RANK": str(rank)}
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment | own)))
            stack.callback(ranks[-1].kill)
        assert [process.wait(limit_s) for process in ranks] == [0] * len(names)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(len(names))]
