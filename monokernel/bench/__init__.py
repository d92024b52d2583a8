"""`monokernel bench`: checks a model, then times it beside its peers."""
