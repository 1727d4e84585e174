"""Model versions, their stored artifacts, and their suggestions for firms."""
