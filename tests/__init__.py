"""Pgx installs a package of this name, which would hide this folder if it had no such file."""
