"""For scripts that import these from here. Nothing of ours does, since a package on PyPI has the same name."""

from meter import *  # noqa: F403
