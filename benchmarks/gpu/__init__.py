"""`make bench-gpu`: Qwen3-8B's shapes with dummy weights on one GPU. It needs no Ray, network or weights.

Each figure stands beside its roofline and beside transformers, all measured in this run. Without a GPU it rehearses,
with a tiny model and small loads.
"""
