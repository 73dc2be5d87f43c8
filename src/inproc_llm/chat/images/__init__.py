"""Images in messages: their parts, their files and pixels, and their places in a prompt."""
