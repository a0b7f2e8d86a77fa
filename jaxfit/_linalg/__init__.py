"""Dense, Krylov and rotation routines that can be fused into a kernel."""
