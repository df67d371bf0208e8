"""A batch on Ray: a `cluster` has one `worker` for each GPU, and they are `sharing` their code."""
