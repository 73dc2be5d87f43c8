"""llama.cpp's GGUF files, which hold a model's config, tokenizer and weights together."""

from .model import GgufModel, read_own_tokenizer

__all__ = ["GgufModel", "read_own_tokenizer"]
