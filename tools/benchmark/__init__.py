"""The benchmark: nearpage beside its peers. Run it with `python -m tools.benchmark`."""
