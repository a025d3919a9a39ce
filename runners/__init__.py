"""Everything with side effects: commands, environments, the loop, checkpoints and logs."""
