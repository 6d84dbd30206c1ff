"""The search for the fastest setups that fit."""
