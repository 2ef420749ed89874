"""The checks behind cross/check."""
