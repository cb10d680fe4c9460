"""The ways back from a module to a file."""
