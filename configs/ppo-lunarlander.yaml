# PPO on LunarLander-v3.
# Needs: the box2d extra
# Reaches: 200, within 200,000 steps
extends: ppo
env:
  id: LunarLander-v3
agent:
  rollout_steps: 64
  epochs: 4
learner:
  lr: {start: 2e-3, end: 2e-4, steps: 400_000}
eval:
  every_steps: 20_000
stop:
  score: 200
