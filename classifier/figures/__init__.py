"""The models of a firm's figures, and their preprocessing."""
