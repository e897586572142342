import os
import shutil
import subprocess

import pytest

from wavesmith.schedules import records

distributed, dask, psutil = map(pytest.importorskip, ("distributed", "dask", "psutil"))
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
KERNELS = "".join(f"[kernels.k{n}]\nexpr = 'a + {n}'\ndtype = 'f32'\n" for n in range(3))


def listening():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {each.laddr.ip for process in processes for each in process.net_connections() if each.status == "LISTEN"}


def test_problems_are_shared_among_the_devices_of_a_local_cluster(wavesmith, tmp_path):
    (tmp_path / "k.toml").write_text(KERNELS)
    options = {"n_workers": 2, "threads_per_worker": 1, **LOOPBACK}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        assert listening() == {"127.0.0.1"}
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


def test_an_address_that_dask_cannot_read_is_one_line_of_error(wavesmith):
    wavesmith("tune", "--expr", "a", "-t", "cpu", "--cluster", "foo://127.0.0.1:1", "-o", "r.toml").assert_fails_with(
        "foo"
    )


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls_takes_its_certificates_from_dasks_settings(wavesmith, tmp_path):
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=tuning -out cert.pem -keyout key.pem"
    subprocess.run(request.split(), check=True, capture_output=True, timeout=60)
    pair = {"cert": str(tmp_path / "cert.pem"), "key": str(tmp_path / "key.pem")}
    settings = {f"{role}.{name}": pair[name] for role in ("scheduler", "worker", "client") for name in pair}
    settings = {f"distributed.comm.tls.{name}": path for name, path in (settings | {"ca-file": pair["cert"]}).items()}
    with (
        dask.config.set(settings),
        distributed.LocalCluster(
            n_workers=1, threads_per_worker=1, processes=False, protocol="tls", **LOOPBACK
        ) as cluster,
    ):
        assert listening() == {"127.0.0.1"} and cluster.scheduler_address.startswith("tls://")
        words = ["tune", "--expr", "a + 0", "--dtype", "f32", "--size", 4096, "--candidates", 1, "-t", "cpu"]
        words += ["--cluster", cluster.scheduler_address, "-o", "r.toml"]
        for certificate, message in ((None, "needs certificates"), ("absent.pem", "cannot load the certificates")):
            with dask.config.set({"distributed.comm.tls.client.cert": certificate}):
                wavesmith(*words).assert_fails_with(message)
        with dask.config.set({"distributed.comm.require-encryption": True}):
            assert wavesmith(*words).status == 0
            wavesmith(*(str(word).replace("tls:", "tcp:") for word in words)).assert_fails_with("must start with tls")
    assert [each.figures for each in records.read(tmp_path / "r.toml")] == ["measured"]
