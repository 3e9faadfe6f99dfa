"""Measurements that `baton bench` cannot make from outside. Run each as a module, on a quiet machine."""
