"""Experiments that try to prove a pipeline wrong."""
