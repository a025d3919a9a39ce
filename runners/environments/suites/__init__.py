"""An adapter for each suite that `create_gym_environment.backend` can name."""
