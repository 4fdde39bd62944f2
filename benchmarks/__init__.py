"""Benchmarks. `python -m benchmarks --help` lists them, and docs/speed.md has their methods and figures."""
