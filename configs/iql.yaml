# Implicit Q-learning, for logs with actions of either kind and columns in any units.
# Needs: data.path, and the names of its columns
# Reaches: most of the way from a poor, noisy controller to the best policy
agent:
  name: iql
  reward_scale: auto
  n_step: 1
  loss: squared
  tau: 0.05
  expectile: 0.8
  actor_hidden: [64, 64]
learner:
  lr: {start: 1e-3, end: 5e-5, steps: 20_000}
  max_grad_norm: null
eval:
  every_updates: 5000
stop:
  updates: 20_000
