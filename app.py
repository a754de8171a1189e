"""Chat with a model in your browser: python app.py [--model M] [--port N]"""

from laguna_lab.apps.cli import app_main

if __name__ == "__main__":
    app_main()
