"""Times paimon-sync against other Paimon readers: `python -m benchmarks --help`."""
