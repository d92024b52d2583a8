"""The kernel's headers, installed with the package because GPU code is compiled when a model is loaded."""
