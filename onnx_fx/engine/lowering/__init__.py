"""Turn aten calls into nodes of the graph, as they are made."""
