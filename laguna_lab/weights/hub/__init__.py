"""Downloads from the Hugging Face hub: model names, retries, and shards that resume."""
