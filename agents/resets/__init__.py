"""Ways to redraw parts of a network during training, so that it stays able to learn."""
