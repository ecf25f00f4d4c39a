"""Flow control: when an actor may play, and when the learner may learn."""
