"""A search for hyperparameters: trials from Optuna, halved as they train, run as sweeps."""
