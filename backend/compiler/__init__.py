"""Turns a block into code: a trace here, then Inductor in a worker. Heavy imports come late."""
