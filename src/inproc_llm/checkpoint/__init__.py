"""The file from which a batch resumes."""
