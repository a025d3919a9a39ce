"""What any command needs: flags, extras, signals, child processes and process settings."""
