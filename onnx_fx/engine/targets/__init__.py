"""Build a program for a device, and launch it. Each target is a `Target`, and knows no other."""
