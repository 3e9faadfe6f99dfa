"""Triton kernels, FlashAttention where it is installed, and CUDA graphs for decode."""
