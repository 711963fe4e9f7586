"""What the training loop trains: building a model, running a batch through it, and saving it."""
