"""Without this, collecting the doctests of one file runs it, and registers its classes, twice."""

import jaxfit  # noqa: F401
