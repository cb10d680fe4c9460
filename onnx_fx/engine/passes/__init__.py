"""Rewrite a program's graph, and then assign its memory."""
