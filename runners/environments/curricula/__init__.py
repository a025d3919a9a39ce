"""Environment parameters that are drawn for each episode, and curricula of them."""
