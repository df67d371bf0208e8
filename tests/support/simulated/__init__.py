"""Stand-ins for what CI lacks. They add to the tests on real parts, and replace none."""
