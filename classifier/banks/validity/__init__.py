"""Cluster validity indices, and their vote on the number of clusters."""
