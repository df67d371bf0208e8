"""The jobs as users list them: a `job_file` with its `columns`, and a `grid` on top of it."""
