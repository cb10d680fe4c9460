"""Print a kernel as source. Only numbers and names of our own making reach the text."""
