"""Token ids in, token ids out: the scheduler, the model and the thread that runs them."""
