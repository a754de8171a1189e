"""A model split by layers over the machines of a Ray cluster. docs/cluster.md is its manual."""
