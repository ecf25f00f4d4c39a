# NAF on LunarLanderContinuous-v3.
# Needs: the box2d extra
# Reaches: 200; docs/performance.md has each seed
extends: naf
env:
  id: LunarLanderContinuous-v3
agent:
  reward_scale: 0.1
  gamma: 0.995
  tau: 0.05
network:
  hidden: [128, 128]
learner:
  lr: 2e-3
eval:
  every_steps: 25_000
  episodes: 16
stop:
  steps: 700_000
  score: 240
