"""Made-up suppliers and worked cases that only the notebooks use."""
