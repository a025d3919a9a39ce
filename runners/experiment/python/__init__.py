"""Training from Python: `train` and `load_run`, which build an ordinary `Runner`."""
