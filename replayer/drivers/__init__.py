"""A driver says what reaches the engine next, and answers for the model and the outside world."""
