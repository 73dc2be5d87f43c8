"""One request on the caller's side: encoding it, submitting it and reading its outputs."""
