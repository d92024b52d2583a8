"""`monokernel profile`: where a step's time goes, from timestamps that the kernel takes."""
