"""The learner, and what brings it batches and takes its weights away. Begin with `learner`."""
