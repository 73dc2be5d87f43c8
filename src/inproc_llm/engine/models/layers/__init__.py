"""The layers of our own decoder, written against `Ops`."""
