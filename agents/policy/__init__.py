"""A trained agent outside a run, and the files that store it."""
