"""Take out of a loop's steps whatever does not depend on its state."""
