"""Shows on one of our nodes what a sampler is waiting for, and how it ended."""

from server import PromptServer

from warmstart.status import ModelReport


class Progress:
    def __init__(self, node_id: str | None) -> None:
        self._node_id = node_id
        self._shown: str | None = None
        self._busy = False

    def working(self, text: str) -> None:
        self._busy = True
        self.show(text)

    def settle(self, report: ModelReport) -> None:
        self._busy = False
        lines = [f"{report.compiled_blocks} of {report.blocks} blocks compiled"]
        lines += [f"{count} uncompiled: {reason}" for reason, count in report.uncompiled.items()]
        self.show("\n".join(lines))

    def close(self) -> None:
        if self._busy:
            self.show("Stopped before compiling had finished")

    def show(self, text: str) -> None:
        server = getattr(PromptServer, "instance", None)
        if server is not None and self._node_id is not None and text != self._shown:
            server.send_progress_text(text, self._node_id, server.client_id)
        self._shown = text
