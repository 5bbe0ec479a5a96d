"""The accelerator kernels, in Pallas."""
