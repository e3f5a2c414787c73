"""The user's inline PTX, for targets that cannot run it."""
