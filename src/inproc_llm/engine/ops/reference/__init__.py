"""The plain-torch back end, which defines every operation and is the others' oracle."""
