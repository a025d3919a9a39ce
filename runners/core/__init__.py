"""The pure heart of a run: the loop, its clock, the time step and the error flags."""
