"""Several players at once: the team that holds them, and learners that model each other."""
