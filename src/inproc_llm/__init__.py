"""An LLM engine in your own process: `llm = LLM("Qwen/Qwen3-4B"); await llm.chat("Hi")`."""
