"""The HTTP server: `monokernel serve`."""
