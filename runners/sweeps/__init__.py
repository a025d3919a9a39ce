"""Many runs from one command: a grid of bindings times seeds."""
