"""Reads the gin vocabulary of Dopamine (Castro et al. 2018). No other package knows its names."""
