"""The relay and its peers, measured side by side from outside their processes.

`rows` says what is compared and against which target, `servers` starts what is measured, `backend`
feeds it changes, and `load` plays the clients. None of it imports the relay.
"""


class Failure(Exception):
    """A server gave a wrong answer or none, so the row has no figure."""


class Missing(Exception):
    """A program that the row needs is not installed."""
