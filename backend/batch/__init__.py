"""`warmstart run`: one workflow over many jobs. It talks HTTP to ComfyUI, and imports no torch.

To follow one job, read `command`, then `plan`, `scheduler` and `client`.
"""
