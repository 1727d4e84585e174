"""Weekly metrics of new firms, drift detection, and alerts."""
