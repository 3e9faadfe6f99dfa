"""The operations that models are made of: a torch reference, tuned CPU kernels and tuned CUDA kernels."""
