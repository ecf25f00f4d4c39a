# REINFORCE on CartPole-v1.
# Needs: nothing more
# Reaches: 475 of 500, in about half a minute
extends: reinforce
env:
  id: CartPole-v1
agent:
  reward_scale: 1
eval:
  every_steps: 10_000
  episodes: 48
stop:
  steps: 1_000_000
  score: 500
