"""Reads the .demo recordings of Unity ML-Agents."""
