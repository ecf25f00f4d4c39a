# PPO against its own past, for an unknown game of several players.
# Needs: env.id, and the pettingzoo extra
# Reaches: perfect play at tic-tac-toe, and close to it at Kuhn poker
extends: ppo
agent:
  gamma: 0.995
  rollout_steps: 32
  epochs: 4
  # With less entropy, a higher final rate or more past opponents, a policy that must mix goes round
  # in circles.
  entropy_bonus: {start: 0.2, end: 0.1, steps: 800_000}
network:
  encoder: flat
  hidden: [256, 256]
actors:
  envs_total: 64
players:
  latest_share: 0.8
learner:
  batch_size: 512
  lr: {start: 7e-4, end: 1e-5, steps: 800_000}
eval:
  every_steps: 100_000
  episodes: 200
checkpoint:
  snapshot_every_steps: 100_000
stop:
  steps: 1_200_000
