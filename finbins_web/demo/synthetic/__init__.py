"""Synthetic data for the demo, tests and benchmarks. It does not import Django."""

from finbins_web.demo.synthetic.industries import INDUSTRIES
from finbins_web.demo.synthetic.register import SyntheticRegister, generate_register

__all__ = ["INDUSTRIES", "SyntheticRegister", "generate_register"]
