# Behaviour cloning, for logs with actions of either kind.
# Needs: data.path, and the names of its columns
# Reaches: what the logged controller does, less its noise
agent:
  name: bc
learner:
  lr: {start: 1e-3, end: 5e-5, steps: 10_000}
eval:
  every_updates: 5000
stop:
  updates: 10_000
