"""Grouped GEMM with a fixed N and K."""
