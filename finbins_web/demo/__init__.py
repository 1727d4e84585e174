"""The demo installation, and the synthetic data that it shares with tests and benchmarks."""
