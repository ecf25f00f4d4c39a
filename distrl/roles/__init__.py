"""Actor, learner, evaluator and coordinator: plain classes that know nothing of Ray."""
