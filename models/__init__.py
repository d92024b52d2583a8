"""One module for each model_type. Each has describe(config), which returns a Description."""
