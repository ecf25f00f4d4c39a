# REINFORCE, with sound defaults for an unknown env with discrete or continuous actions.
# Needs: env.id
# Reaches: see its preset cartpole-reinforce
agent:
  name: reinforce
  reward_scale: auto
  entropy_bonus: 0.01
network:
  hidden: [64, 64]
learner:
  optimizer: rmsprop
  batch_size: 1024
  lr: 1e-3
eval:
  every_steps: 25_000
stop:
  steps: 2_000_000
