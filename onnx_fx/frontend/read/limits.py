"""What a file may ask for. docs/loading.md states these to users."""

# Protobuf's own limit on one message.
MAX_FILE_BYTES = 2**31 - 1
# Bodies within bodies. Protobuf parses no deeper.
MAX_NESTING = 32
MAX_CALL_DEPTH = 64
MAX_INLINED_NODES = 250_000
# All sparse tensors together, once they are dense.
MAX_DENSE_BYTES = 2**30
# NumPy's limit before version 2.
MAX_RANK = 32
