# Double DQN on CartPole-v1.
# Needs: nothing more
# Reaches: 475 of 500
extends: dqn
env:
  id: CartPole-v1
eval:
  every_steps: 2500
  episodes: 32
stop:
  steps: 200_000
  score: 500
