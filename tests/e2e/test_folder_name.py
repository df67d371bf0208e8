"""The checkout of this server is called "My Plugin-v1.0"."""

import urllib.error
from urllib.parse import quote

import pytest

from support import CHECKOUT

NAME = "My Plugin-v1.0"


def test_panel_and_templates_are_served_as_comfyui_lists_them(cpu_server):
    scripts = [url for url in cpu_server.request("/extensions") if quote(NAME) in url]
    files = {url: CHECKOUT / "web" / url.split("/", 3)[3] for url in scripts}
    for name in cpu_server.request("/workflow_templates")[NAME]:
        url = quote(f"/api/workflow_templates/{NAME}/{name}.json")
        files[url] = CHECKOUT / "workflows" / f"{name}.json"
    assert len(files) > len(scripts) > 0
    for url, file in files.items():
        assert cpu_server.request(url, parse=False) == file.read_bytes()


@pytest.mark.parametrize("file", ["..%2Finstall.py", "absent.js", "docs"])
def test_nothing_else_is(cpu_server, file):
    with pytest.raises(urllib.error.HTTPError, match="404"):
        cpu_server.request(f"/extensions/{quote(NAME)}/{file}")
