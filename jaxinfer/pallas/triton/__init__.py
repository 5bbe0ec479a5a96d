"""The kernels for NVIDIA cards from sm_80 on, through Pallas's Triton lowering."""
