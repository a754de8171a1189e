"""The commands that take seconds still print the keys of 466a682's docs. tests/test_release_surface.py has the rest."""

from ..release import surface


def test_measuring_commands_keep_their_keys(tmp_path):
    assert surface.broken(surface.documented(surface.measurements), surface.measurements(tmp_path)) == []
