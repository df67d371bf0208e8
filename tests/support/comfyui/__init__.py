"""Runs jobs in a real ComfyUI: in a server, a browser, a batch or this process."""
