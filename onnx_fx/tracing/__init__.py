"""What dynamo, inductor and `torch.export` see of loops and branches."""
