# Double DQN on LunarLander-v3.
# Needs: the box2d extra
# Reaches: 200, in about a minute
extends: dqn
env:
  id: LunarLander-v3
agent:
  gamma: 0.995
  reward_scale: 0.1
  tau: 0.05
learner:
  lr: 2e-3
eval:
  every_steps: 25_000
  episodes: 16
stop:
  score: 240
