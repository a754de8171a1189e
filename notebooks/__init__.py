"""The course. `laguna-lab notebooks` copies it out of an installed package."""
