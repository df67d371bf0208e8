"""The levels of approximation, and the share of a run's work that each one leaves."""

WORK = {"light": 3 / 4, "medium": 1 / 2, "strong": 1 / 3}
LEVELS = tuple(WORK)
DEFAULT = "medium"


def checked(level: object, name: str = "level") -> str:
    if not isinstance(level, str) or level not in WORK:
        raise ValueError(f"Warmstart: {name} is {level!r}. Use one of: {', '.join(LEVELS)}.")
    return level
