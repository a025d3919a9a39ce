"""Code that watches a run: the protocol, trackers and videos."""
