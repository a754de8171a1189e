"""Between text and token ids: the tokenizer, streaming, chat templates, reasoning and tool calls."""
