"""Every use of torch's private names, which any release may move or remove."""
