# PPO against its own past, for an unknown game of several players.
# Needs: env.id, and the pettingzoo extra
# Reaches: perfect play at tic-tac-toe, and close to it at Kuhn poker
extends: ppo
agent:
  gamma: 0.995
  rollout_steps: 32
  epochs: 4
  entropy_bonus: {start: 0.15, end: 0.05, steps: 1_000_000}
network:
  encoder: flat
  hidden: [256, 256]
actors:
  envs_total: 64
learner:
  lr: {start: 1e-3, end: 5e-5, steps: 1_000_000}
eval:
  every_steps: 100_000
  episodes: 200
checkpoint:
  snapshot_every_steps: 100_000
stop:
  steps: 2_000_000
