"""What changed between two collections of flags, worked out the plain way."""


def diff(old, new):
    """The changes that turn `old` into `new`, deletes first."""
    upserts = {flag_id: flag for flag_id, flag in new.items() if old.get(flag_id) != flag}
    return dict.fromkeys(old.keys() - new.keys()) | upserts
