import pytest

from plugin.nodes.panel.routes import is_foreign


@pytest.mark.parametrize(
    ("allowed", "origin", "foreign"),
    [
        ("*", "http://other.example", True),
        ("*", "null", True),
        ("http://mine.example", "http://other.example", True),
        ("http://mine.example", "http://mine.example", False),
    ],
)
@pytest.mark.parametrize("site", [{}, {"Sec-Fetch-Site": "cross-site"}])
def test_cors_lets_only_an_origin_that_it_names_change_things(allowed, origin, foreign, site):
    assert is_foreign({"Host": "127.0.0.1:8188", "Origin": origin} | site, allowed) == foreign
