"""The kernels for NVIDIA cards from sm_75 on, through Pallas's Mosaic GPU lowering."""
