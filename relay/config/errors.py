"""The one error that stops a node from starting."""


class BadSetting(ValueError):
    """The operator must change something. The message says what, and holds no secret."""
