"""The tile cores of native/include/ckreg/cuda."""
