"""Layout search and swap insertion."""
