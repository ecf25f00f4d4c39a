# NAF on LunarLanderContinuous-v3.
# Needs: the box2d extra
# Reaches: 200, in one to three minutes
extends: naf
env:
  id: LunarLanderContinuous-v3
agent:
  tau: 0.02
network:
  hidden: [128, 128]
eval:
  every_steps: 25_000
  episodes: 32
stop:
  steps: 700_000
  score: 240
