"""The Gradio app: a thin front over api.py."""
