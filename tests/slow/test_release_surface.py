"""The commands that take seconds still print the keys of 41dbc83. tests/test_release_surface.py has the others."""

from ..release import surface


def test_measuring_commands_keep_their_keys(tmp_path):
    assert list(surface.breaks(surface.released(surface.measurements), surface.measurements(tmp_path))) == []
