"""A forked child makes its own calls and exits, whatever its parent's threads were doing."""

import os
import subprocess
import sys
import textwrap

import pytest

from building import ROOT

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
START = """
import os, signal, sys, threading, time
import numpy as np
import wavesmith as ws

small, large = np.arange(64, dtype="f4"), np.arange(2**18, dtype="f4")
reached, released = threading.Event(), threading.Event()
parent = os.getpid()

def add(x, **options):
    assert (ws.add(x, x, **options) == 2 * x).all()

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        work()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0

def pausing(function):
    def paused(*arguments, **named):
        if os.getpid() == parent and not reached.is_set():
            reached.set()
            released.wait(100)
        return function(*arguments, **named)
    return paused

def fork_during(work):
    done = []
    (thread := threading.Thread(target=lambda: done.append(work()), daemon=True)).start()
    assert reached.wait(100)
    in_child(work)
    released.set()
    thread.join()
    assert done
"""


def check(program, *words, cache=None):
    environment = {**os.environ, **({"WAVESMITH_CACHE": str(cache)} if cache else {})}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", START + textwrap.dedent(program), *words]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")


def test_children_and_their_children_call_and_exit():
    check("""
        import multiprocessing
        add(small), add(large)
        in_child(lambda: None)
        in_child(lambda: (add(large), in_child(lambda: (add(small), add(large)))))
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(add, [small, large])
        add(large)
    """)


def test_a_fork_while_another_thread_runs_kernels():
    check("""
        def busy():
            while not released.is_set():
                add(large)
        add(large)
        (thread := threading.Thread(target=busy, daemon=True)).start()
        for _ in range(10):
            in_child(lambda: add(large))
        released.set()
        thread.join()
    """)


@pytest.mark.parametrize(
    "pause, device",
    [
        ("from wavesmith.runtime import iree_launcher as m; m.read_module = pausing(m.read_module)", "cpu"),
        ("from wavesmith.runtime.iree_launcher import IreeDevice as m; m.__init__ = pausing(m.__init__)", "cpu"),
        ("from wavesmith.ops.elementwise.spec import Spec; m = Spec.results; m.func = pausing(m.func)", "cpu"),
        ("from wavesmith.sim import simulator; m = simulator.Call; m.launch = pausing(m.launch)", "sim:gfx942"),
    ],
    ids=["loading", "opening", "cached_property", "launching"],
)
def test_a_fork_while_another_thread_holds_a_lock(pause, device):
    check(f"{pause}\nfork_during(lambda: add(small, device='{device}'))")


def test_a_fork_while_another_thread_compiles(tmp_path):
    program = """
        from wavesmith.compiler.iree import Workspace
        Workspace.run = pausing(Workspace.run)
        fork_during(lambda: add(small))
    """
    check(program, cache=tmp_path)


def test_a_fork_while_another_thread_imports():
    check("""
        class Slow:
            def find_spec(self, name, *_):
                if name == "wavesmith.runtime.drivers.simulated" and not reached.is_set():
                    reached.set()
                    time.sleep(0.2)
        sys.meta_path.insert(0, Slow())
        fork_during(lambda: ws.SimulatedDevice("gfx942"))
    """)


def test_a_fork_while_another_thread_is_about_to_import():
    check("""
        class Slow:
            def create_module(self, spec):
                time.sleep(0.4)
            def exec_module(self, module):
                pass
            def find_spec(self, name, *_):
                return importlib.machinery.ModuleSpec(name, self) if name == "wavesmith.late" else None
        import importlib.machinery
        os.register_at_fork(before=lambda: (reached.set(), time.sleep(0.2)))  # it runs after our own hook
        import wavesmith.forks
        sys.meta_path.insert(0, Slow())
        def late():
            reached.wait(100)
            import wavesmith.late
        threading.Thread(target=late).start()
        in_child(lambda: __import__("wavesmith.late"))
    """)


def test_a_child_does_not_hold_the_pipes_of_a_compile_open(tmp_path):
    program = """
        import subprocess
        start = subprocess._fork_exec
        def slow(*arguments):
            reached.set()
            time.sleep(0.2)
            return start(*arguments)
        subprocess._fork_exec = slow
        (thread := threading.Thread(target=add, args=[small], daemon=True)).start()
        reached.wait(100)
        if not (child := os.fork()):
            time.sleep(90)
            os._exit(0)
        thread.join(60)
        has_hung = thread.is_alive()
        os.kill(child, signal.SIGKILL)
        assert not has_hung
    """
    check(program, cache=tmp_path)


def test_a_programs_state_is_not_reset_in_silence(tmp_path):
    program = """
        from wavesmith.cli import main
        main(["compile", sys.argv[1], "-q", "-t", "cpu", "-o", sys.argv[2]])
        ones, total = np.ones(8, "f4"), ws.load(sys.argv[2])["state"]
        assert [total(ones)[0], total(ones)[0]] == [2, 4]
        def child():
            with np.testing.assert_raises_regex(ws.DeviceError, "keeps state"):
                total(ones)
            assert ws.load(sys.argv[2])["state"](ones)[0] == 2
        in_child(child)
    """
    check(program, ROOT / "tests" / "programs" / "data" / "state.mlir", tmp_path / "k.wsb")


def test_only_the_parent_writes_a_recording(tmp_path):
    (program := tmp_path / "forking.py").write_text(START + "in_child(lambda: None)\nadd(small)")
    command = [sys.executable, "-m", "wavesmith", "record", program, "-o", tmp_path / "k.toml"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and done.stderr.endswith("1 kernel\n"), done.stderr
