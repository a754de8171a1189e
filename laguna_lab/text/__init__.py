"""Between text and token ids: the tokenizer, streaming, chat templates, and telling reasoning from the answer."""
