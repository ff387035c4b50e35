"""The contract against import cycles can fail."""

import pytest

grimp = pytest.importorskip("grimp")


@pytest.mark.parametrize(("last_import", "kept"), [("import os", True), ("from circle import a", False)])
def test_a_cycle_through_type_checking_is_found(tmp_path, monkeypatch, last_import, kept):
    from tests.import_cycles import NoCycles

    files = {"__init__": "", "a": "from circle import b", "b": "from circle import c"}
    files["c"] = f"from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    {last_import}"
    (tmp_path / "circle").mkdir()
    for name, source in files.items():
        (tmp_path / "circle" / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    graph = grimp.build_graph("circle", cache_dir=None)
    assert NoCycles("cycles", {}, {}).check(graph, verbose=False).kept is kept
