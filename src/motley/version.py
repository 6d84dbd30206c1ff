"""Motley's version, which runs record."""

VERSION = "0.1.0"
