"""Models and pipelines with seeded random weights, tiny or at full size."""
