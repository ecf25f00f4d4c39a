# NAF on Pendulum-v1.
# Needs: nothing more
# Reaches: -170, in about half a minute
extends: naf
env:
  id: Pendulum-v1
agent:
  reward_scale: 0.1
  tau: 0.02
  noise_scale: {start: 1.0, end: 0.3, steps: 5000}
network:
  hidden: [64, 64]
replay:
  samples_per_insert: 64
learner:
  lr: {start: 3e-3, end: 3e-4, steps: 24_000}
eval:
  every_steps: 8000
  episodes: 32
stop:
  steps: 24_000
