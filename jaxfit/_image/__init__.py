"""Image validation, filtering and resampling."""
