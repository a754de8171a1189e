"""What commit 41dbc83 released, and the means to hold today's code to it. tests/data/README.md lists the files."""

from pathlib import Path

DATA = Path(__file__).parents[1] / "data"
RELEASE = DATA / "release-41dbc83"
