"""Where flags come from.

A transport (`file`, `backend`, `parent`, `poll`) keeps a `Link` equal to what its upstream says.
The source's `Intake` decides how much of that to believe, and `follow` keeps links open.
"""
