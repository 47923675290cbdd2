"""What is computed around a MAP field: the evidence, its gradient and posterior draws."""
