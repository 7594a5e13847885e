"""The kernel cache never hands out code that other source made."""

from engine.kernels import compiler
from engine.kernels.compiler import EntryPoint


def doubled(value: int) -> int:
    return 2 * value


def test_new_source_gets_new_files_and_the_old_ones_go(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(EntryPoint, "defined", [])
    for digest in ("a" * 16, "b" * 16):
        monkeypatch.setattr(compiler, "_source_digest", lambda digest=digest: digest)
        assert EntryPoint(doubled)(21) == 42
        names = [file.name for file in tmp_path.rglob("*.nb[ci]")]
        assert len(names) == 2
        assert all(digest in name for name in names)
