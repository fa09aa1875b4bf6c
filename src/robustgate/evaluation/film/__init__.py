"""A replayed episode as a video of its simulator, beside its clean reference episode."""
