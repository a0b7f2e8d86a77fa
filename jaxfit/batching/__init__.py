"""Many fits: in chunks, over devices, from disk, and of different lengths."""
