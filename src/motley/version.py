"""Motley's version, which runs record."""

VERSION = "0.2.0"
