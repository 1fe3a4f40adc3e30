"""A feature-flag relay: one stream up, any number of subscribers down.

`relay.node` is the place to start reading.
"""

__version__ = "0.1.0"
