"""The search for the figures that best tell codes apart."""
