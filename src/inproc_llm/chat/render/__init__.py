"""Chat requests to token ids: through the model's Jinja template, or through Harmony."""
