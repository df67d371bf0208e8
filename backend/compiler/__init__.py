"""Turns a block into code: `tracing` and then `inductor`, in a `worker` of the `queue`.

Dynamo is not used, since it would trace again after each restart. `guards` stands in for its
guards. Import `tracing.trace`, `symbols` and `inductor` late, since they take seconds.
"""
