"""Readers of the files in which users hold their GEMM shapes."""
