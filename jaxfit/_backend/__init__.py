"""Platform-specific schedules, selected at lowering. Only this package reads the platform."""

from jaxfit._backend.cpu import kernel_lowering  # noqa: F401 (registers the CPU lowering rule)
from jaxfit._backend.gpu import lowering  # noqa: F401 (registers the CUDA lowering rule)
