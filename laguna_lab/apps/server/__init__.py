"""A server for OpenAI's and Anthropic's APIs. Start at serving.py; docs/server.md describes the routes."""
