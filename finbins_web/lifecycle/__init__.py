"""The model lifecycle: training, challenger evaluation, promotion and rescoring."""
