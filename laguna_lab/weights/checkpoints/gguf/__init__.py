"""GGUF files, as llama.cpp and Ollama write them. The gguf package knows the types, and dequantizes them."""
