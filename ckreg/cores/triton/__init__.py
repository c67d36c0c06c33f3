"""The tile core for AMD's cards."""
