# PPO against its own past, for an unknown game of several players.
# Needs: env.id, and the pettingzoo extra
# Reaches: a tic-tac-toe player whose likeliest moves never lose
extends: ppo
agent:
  gamma: 0.995
  rollout_steps: 32
  epochs: 4
  # With less entropy, a higher final rate or more past opponents, a policy that must mix goes round
  # in circles.
  entropy_bonus: 0.18
network:
  encoder: flat
  hidden: [256, 256]
actors:
  envs_total: 64
players:
  latest_share: 0.9
learner:
  batch_size: 512
  threads: 1  # The actors are the limit.
  lr: {start: 7e-4, end: 1e-5, steps: 600_000}
eval:
  every_steps: 100_000
  episodes: 200
checkpoint:
  snapshot_every_steps: 100_000
stop:
  steps: 1_200_000
