"""What a model remembers of its training, and how it is therefore asked."""
