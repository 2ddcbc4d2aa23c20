"""Proves the replacements, and puts them on a module."""
