"""The Gradio app: a thin front over api.py and lab/. page.py is the place to start."""
