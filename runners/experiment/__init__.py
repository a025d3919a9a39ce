"""One run: building it from gin, opening its folder, training and evaluating."""
