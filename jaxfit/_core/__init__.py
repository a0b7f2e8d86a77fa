"""Pytrees, results and input validation. This package imports no other part of jaxfit."""
