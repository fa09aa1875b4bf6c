"""Stored runs of any release, side by side."""
