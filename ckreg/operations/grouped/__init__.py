"""Grouped GEMM."""
