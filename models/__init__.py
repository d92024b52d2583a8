"""One module for each model_type. Each has describe(config, stored), which returns a Description.

`stored` has the names of the checkpoint's tensors, to tell layouts apart. It is empty for the first call, which checks
the config before any weights are downloaded.
"""
