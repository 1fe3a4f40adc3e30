"""Flags to and from protocol messages."""
