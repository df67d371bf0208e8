"""The output folder: `results` to resume from, and their `views` for people."""
