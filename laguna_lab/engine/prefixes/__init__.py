"""Prefix caching: what earlier sequences computed is kept, so that no prefix is computed twice. Start at cache.py."""
