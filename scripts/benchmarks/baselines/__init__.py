"""Servers with no flag logic, each run as a process: what the libraries and kernel cost."""
