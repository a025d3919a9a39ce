"""Finds the operation behind a NaN, for `Runner.debug_nans`. Nothing here runs before one."""
