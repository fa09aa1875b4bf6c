"""Run folders of danijar/dreamerv3, the JAX original, in each of its three generations."""
