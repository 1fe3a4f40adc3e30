"""Drills: real nodes on loopback, broken on a seeded schedule, with every answer checked."""


class Violation(Exception):
    """A node broke a promise."""
