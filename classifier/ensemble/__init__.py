"""The ensemble behind `RegisterCoder`: fold models of each modality, stacked and calibrated."""
