# PPO on LunarLander-v3.
# Needs: the box2d extra
# Reaches: 200, within 400,000 steps
extends: ppo
env:
  id: LunarLander-v3
agent:
  gamma: 0.995
  gae_lambda: 0.98
stop:
  score: 200
