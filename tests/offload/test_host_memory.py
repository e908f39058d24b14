"""The free RAM that a plan starts from."""

import pytest

from ling_edge import cgroups, host_memory


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/a/b",
            {
                "a/b/memory.max": "max",
                "a/memory.max": "900",
                "a/memory.current": "500",
                "a/memory.stat": "inactive_file 70\nactive_file 30",
            },
        ),
        ("0::/", {"memory.max": "max", "memory.high": "600", "memory.current": "100", "memory.stat": "anon 100"}),
        (
            "3:cpu:/\n2:memory:/gone",
            {
                "memory/memory.limit_in_bytes": "700",
                "memory/memory.usage_in_bytes": "250",
                "memory/memory.stat": "total_active_file 50",
            },
        ),
    ],
)
def test_available_ram_respects_cgroups(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    assert host_memory.available_ram() == 500
