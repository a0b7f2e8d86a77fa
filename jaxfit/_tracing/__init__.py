"""Tracing of functions to programs, trace caching, jaxpr analysis and sharding types."""
