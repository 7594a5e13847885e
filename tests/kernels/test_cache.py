"""The kernel cache: it is used wherever it can be read, and never hands out stale or damaged code."""

import errno
import mmap
import os
import subprocess
import sys
from pathlib import Path

import numba
import platformdirs
import pytest
from platformdirs import user_cache_path

from engine import settings, warming
from engine.kernels import cache, shortcuts, target
from engine.kernels.fingerprint import fingerprint
from tests.kernels.sample import ANSWER

ROOT = Path(__file__).parents[2]
SOURCE = Path(__file__).with_name("sample.py").read_text()


class Installation:
    """Runs the sample as a new process would, with its three cache folders under `root`."""

    def __init__(self, root, monkeypatch):
        self.root, self.compilations, self._monkeypatch = root, 0, monkeypatch
        monkeypatch.setattr(numba.config, "CACHE_DIR", "")
        monkeypatch.setattr(cache, "__file__", str(root / "package" / "cache.py"))
        monkeypatch.setattr(platformdirs, "user_cache_path", lambda *_, **__: root / "home")
        original = shortcuts.compile_entry_point

        def counted(*arguments):
            self.compilations += 1
            return original(*arguments)

        monkeypatch.setattr(shortcuts, "compile_entry_point", counted)

    def module(self, old="", new=""):
        assert old in SOURCE
        module = type(sys)("installed_sample")
        self._monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(SOURCE.replace(old, new), vars(module))
        return module

    def answer(self, *edit):
        return self.module(*edit).answer()

    def files(self):
        return [path for path in self.root.rglob("*") if path.is_file()]

    def forbid_writing(self, folder):
        """Modes would not hold back root."""
        original = Path.touch

        def touch(path, **options):
            if path.is_relative_to(self.root / folder):
                raise OSError(errno.EROFS, "Read-only file system")
            original(path, **options)

        self._monkeypatch.setattr(Path, "touch", touch)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    return Installation(tmp_path, monkeypatch)


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_warm_cache_serves_those_who_can_write_nowhere(installed, monkeypatch):
    assert installed.answer() == ANSWER
    installed.forbid_writing(".")
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(installed.root / "chosen"))
    assert (installed.answer(), installed.compilations) == (ANSWER, 1)


def test_a_cold_cache_that_cannot_be_written_costs_only_time(installed):
    installed.forbid_writing(".")
    assert (installed.answer(), installed.files()) == (ANSWER, [])


def test_a_read_only_installation_caches_in_the_users_folder(installed):
    installed.forbid_writing("package")
    assert (installed.answer(), installed.answer(), installed.compilations) == (ANSWER, ANSWER, 1)
    assert [path.parent.name for path in installed.files()] == ["home"]


def test_a_user_without_a_home(installed, monkeypatch):
    pwd = pytest.importorskip("pwd")
    installed.forbid_writing("package")
    monkeypatch.setattr(platformdirs, "user_cache_path", user_cache_path)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(installed.root)
    assert (installed.answer(), installed.files()) == (ANSWER, [])


def test_a_full_disk_leaves_nothing_behind(installed, monkeypatch):
    def fail(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fail)
    assert (installed.answer(), installed.files()) == (ANSWER, [])


def test_a_damaged_file_is_compiled_again_and_replaced(installed):
    installed.answer()
    (file,) = installed.files()
    sound = file.read_bytes()
    flipped = sound[:1000] + bytes([sound[1000] ^ 1]) + sound[1001:]
    for number, damaged in enumerate([b"", sound[:-1], bytes(len(sound)), flipped], start=2):
        file.write_bytes(damaged)
        assert (installed.answer(), installed.answer(), installed.compilations) == (ANSWER, ANSWER, number)


def test_constants_of_other_modules_are_never_stale(installed, monkeypatch):
    installed.answer()
    monkeypatch.setattr(mmap, "PAGESIZE", 1 << 20)
    assert installed.answer()[3] == 1 << 20
    monkeypatch.setattr(settings, "MAX_DIMENSIONS", 5)
    assert installed.answer()[4] == 5


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("OFFSET = 100", "OFFSET = 101", True),
        ("OFFSET = 100", "OFFSET = 100.0", True),
        ("I64(7)", "I64(8)", True),
        ("count < 3", "count <= 3", True),
        ("math.sqrt", "math.sin", True),
        ("    factor: float\n    calls: int", "    calls: int\n    factor: float", True),
        ("extra: float", "extra: int", True),
        ("@instruction(int)", "@instruction(float)", True),
        ("@inline", "@kernel", True),
        ("UNUSED = 1", "UNUSED = 2\n\n# Every line moves.", False),
        ("UNUSED = 1", "calls = object()  # also the name of a field", False),
        ("factor=0.5", "factor=0.25", False),
    ],
)
def test_the_fingerprint_follows_what_is_compiled_in(installed, old, new, matters):
    before = fingerprint(installed.module().fill._function)
    assert (fingerprint(installed.module(old, new).fill._function) != before) == matters


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (numba, "__version__", "0.1"),
        (numba.config, "BOUNDSCHECK", 2),
        (sys.implementation, "cache_tag", "cpython-399"),
        (target, "current", lambda: target.Target("riscv64-linux-gnu", "generic", "")),
    ],
)
def test_the_fingerprint_follows_the_tools_and_the_cpu(monkeypatch, owner, name, value):
    def plain() -> int:
        return 1

    before = fingerprint(plain)
    monkeypatch.setattr(owner, name, value)
    assert fingerprint(plain) != before


def test_old_versions_make_room(installed, monkeypatch):
    monkeypatch.setattr(cache, "VERSIONS_KEPT", 1)
    installed.answer()
    os.utime(installed.files()[0], (0, 0))
    for _ in range(2):
        assert installed.answer("I64(7)", "I64(8)")[2] == 108
    assert (len(installed.files()), installed.compilations) == (1, 2)


def test_after_warmup_another_process_compiles_nothing():
    warming.warmup()
    code = """
import gc, importlib, pkgutil, numba, engine
from engine.kernels import compiler
del compiler._compiling
for module in pkgutil.walk_packages(engine.__path__, "engine."):
    if not module.name.endswith("__main__") and ".distributed" not in module.name:
        importlib.import_module(module.name)
everything = gc.get_objects()
print(len([each.compiled for each in everything if type(each) is compiler.EntryPoint]))
"""
    assert int(python(code, PYTHONHASHSEED="7")) == len(set(warming.entry_points()))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system never forks")
@pytest.mark.parametrize("work", ["sample.answer", "lambda: numba.njit(lambda: 1)()"])
def test_a_fork_while_another_thread_compiles(tmp_path, work):
    code = f"""
import os, signal, threading, numba
from numba.core import event
from tests.kernels import sample

compiling, forking = threading.Event(), threading.Event()
class Pause(event.Listener):
    def on_start(self, _):
        compiling.set()
        forking.wait()
    def on_end(self, _):
        pass

event.register("numba:run_pass", Pause())
os.register_at_fork(before=forking.set)
thread = threading.Thread(target={work})
thread.start()
compiling.wait()
if (child := os.fork()) == 0:
    signal.alarm(300)
    os._exit(sample.answer() != sample.ANSWER)
thread.join()
print(os.waitpid(child, 0)[1], sample.answer() == sample.ANSWER)
"""
    assert python(code, NUMBA_CACHE_DIR=str(tmp_path)) == "0 True"


def test_compiling_is_logged_and_loading_is_not(installed, caplog):
    with caplog.at_level("INFO", "engine"):
        installed.answer()
        installed.answer()
    assert [(each.name, each.message[:9]) for each in caplog.records] == [("engine", "Compiling")]
