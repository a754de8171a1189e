"""An OpenAI-compatible server: a thin front over api.py. docs/server.md describes its routes."""
