"""Training from Python: `train` and `load_run`, which give an ordinary run."""
