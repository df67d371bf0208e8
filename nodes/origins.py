"""Tells a request of ComfyUI's own page, or of a program, from one that another site has sent."""

from collections.abc import Mapping

#: web/client.js sends it. No other site can, since ComfyUI's CORS headers never allow it.
PANEL_HEADER = "Warmstart-Panel"


def is_foreign(headers: Mapping[str, str], cors_origin: str | None) -> bool:
    """`cors_origin` is that of --enable-cors-header. Its default, `*`, vouches for nobody."""
    origin, site = headers.get("Origin"), headers.get("Sec-Fetch-Site")
    if origin is not None and origin == cors_origin:
        return False
    if site is not None:  # which browsers send only to HTTPS and to loopback
        return site not in ("same-origin", "none")
    if origin is None:  # a browser gives every POST one, if only "null"
        return False
    # A proxy may have rewritten the host.
    own_host = origin.partition("://")[2].lower() == headers.get("Host", "?").lower()
    return not own_host and PANEL_HEADER not in headers
