"""A `workflow`: its `files`, the `conversion` of a saved one, and the `inputs` that jobs set."""
