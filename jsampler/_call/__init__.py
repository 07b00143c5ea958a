"""One call in either library: its operation, the types and forms of its arguments, and their checks."""
