"""The Gradio app, a front end for api/ and lab/. Start at page.py."""
