"""A solver as one CUDA kernel: translation from its jaxpr, compilation and launch."""
