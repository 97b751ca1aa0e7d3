"""Two hosts, as network namespaces that are joined to each other and to nothing else."""

import shutil

import pytest

from tests.distributed.layouts import Job
from tests.hosts import can_make_hosts, hosts, launch_on


def train(rank, root, seed, stop):
    found = []
    for layout, write_on in [("ddp", "main"), ("fsdp2", "node")]:
        for name, seed_of_job in [(f"unbroken-{stop}", 0), ("broken", seed)]:
            job = Job(layout, seed_of_job)
            with job.manager(root / str(rank) / f"{write_on}-{name}", write_on=write_on) as manager:
                start = manager.resume()
                job.step(stop - start)
                manager.save(stop - 1)
            found.append((start, job.local_bits()))
    return found


@pytest.mark.processes
@pytest.mark.soak
def test_a_run_on_two_hosts_with_separate_folders_resumes_exactly(tmp_path):
    if not can_make_hosts():
        pytest.skip("needs iproute2 and the right to make network namespaces")
    with hosts(2) as names:
        launch_on(names, train, tmp_path, 0, 2)
        assert not (tmp_path / "1/main-broken").exists()
        shutil.rmtree(tmp_path / "0/node-broken")  # so the second host's copy must serve
        for runs in launch_on(names, train, tmp_path, 5, 4):
            assert [start for start, _ in runs] == [0, 2, 0, 2]
            assert runs[0][1] == runs[1][1]
            assert runs[2][1] == runs[3][1]
