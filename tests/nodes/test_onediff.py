import asyncio

import pytest

import nodes as comfy_nodes
from support import CHECKOUT

PACK = """
class ModelSpeedup:
    pass

NODE_CLASS_MAPPINGS = {"ModelSpeedup": ModelSpeedup}
"""


@pytest.mark.parametrize("order", [1, -1], ids=["loaded first", "loaded last"])
def test_installed_onediff_keeps_its_ids(order, tmp_path, monkeypatch):
    monkeypatch.setattr(comfy_nodes, "NODE_CLASS_MAPPINGS", {})
    (tmp_path / "__init__.py").write_text(PACK)
    for pack in (tmp_path, CHECKOUT)[::order]:
        assert asyncio.run(comfy_nodes.load_custom_node(str(pack)))
    owners = {name: node.__name__ for name, node in comfy_nodes.NODE_CLASS_MAPPINGS.items()}
    assert (owners["ModelSpeedup"], owners["VaeSpeedup"]) == ("ModelSpeedup", "OldVaeSpeedup")
