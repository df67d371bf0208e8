"""The operators that compiled code and rewritten blocks call. To the compiler they are opaque."""
