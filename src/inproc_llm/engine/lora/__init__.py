"""LoRA adapters: what PEFT saves, and how the engine holds and applies it."""
