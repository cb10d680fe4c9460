"""The steps of onnxruntime's searches, which `frontend/rewrite/searches` puts around a decoder.

A *row* is one beam of one batch entry, and `sequences` holds the tokens of each row so far. Every
state grows with the sequences, so a step reads no tensor's values and needs no maximum length.
"""
