"""Loops and branches on data as one operator, so that dynamo neither unrolls nor breaks at them."""
