"""What releases stored and documented, and the code that holds today's to it. tests/data/README.md lists the files."""

from pathlib import Path

DATA = Path(__file__).parents[1] / "data"
RELEASE = DATA / "release-41dbc83"
