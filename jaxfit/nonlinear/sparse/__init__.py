"""Least squares in which each row reads a few blocks of parameters."""
