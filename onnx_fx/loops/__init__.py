"""What a loop is, how it runs as written, and how eager mode rearranges it."""
