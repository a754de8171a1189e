"""The front ends: the command line, the server for coding agents, and the browser app."""
