"""The modules that a loaded model is made of."""
