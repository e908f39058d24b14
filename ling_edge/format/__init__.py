"""What a model is and how it is stored: architecture, weight schemes, the model folder."""
