"""Splice: an accelerator control plane."""
