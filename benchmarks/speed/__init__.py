"""How long things take, against the same jobs in plain PyTorch. See docs/benchmarks.md."""
