"""A reader for each file format. `scans.open_scan` picks one."""
