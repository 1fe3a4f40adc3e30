"""Where flags go. `gate` lets callers in and `fanout` keeps streams current, for each interface."""
