import os

import pytest

from wavesmith import records

distributed = pytest.importorskip("distributed")
KERNELS = "".join(f"[kernels.k{n}]\nexpr = 'a + {n}'\ndtype = 'f32'\n" for n in range(3))


def test_problems_are_shared_among_the_devices_of_a_local_cluster(wavesmith, tmp_path):
    (tmp_path / "k.toml").write_text(KERNELS)
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        words = ["tune", "k.toml", "--size", 4096, "--candidates", 1, "--cluster", cluster.scheduler_address]
        # Each worker seems to have a device of its own.
        client.run(lambda: os.environ.update(HIP_VISIBLE_DEVICES=str(os.getpid())))
        done = wavesmith(*words, "-t", "cpu", "-o", "r.toml")
        assert all(worker in done.err for worker in client.nthreads())
        wavesmith(*words, "-t", "gfx942", "-d", "cpu", "-o", "r.toml").assert_fails_with(
            "cannot time kernels for gfx942"
        )
    assert done.status == 0
    assert [(each.name, each.figures) for each in records.read(tmp_path / "r.toml")] == [
        (f"k{n}", "measured") for n in range(3)
    ]
