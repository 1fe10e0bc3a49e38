"""Jobs made of runs: train, compare, sweep and try fixes."""
