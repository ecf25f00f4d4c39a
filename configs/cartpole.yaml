# Double DQN on CartPole-v1.
# Needs: nothing more
# Reaches: 475 of 500, in about half a minute
extends: dqn
env:
  id: CartPole-v1
agent:
  n_step: 5
  tau: 0.05
  reward_scale: 0.1
  epsilon: {start: 1.0, end: 0.05, steps: 10_000}
network:
  hidden: [64, 64]
learner:
  batch_size: 128
  lr: 2e-3
eval:
  every_steps: 2500
  episodes: 32
stop:
  steps: 200_000
  score: 500
