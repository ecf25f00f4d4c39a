# Ape-X DQN with its paper's settings, but for Adam in place of centred RMSprop.
# Needs: the atari extra, a GPU with 20 GiB for the device cache, and many cores (the paper had 360 actors)
# Reaches: not measured in full; shrunk, it learns a small picture game
extends: atari
env:
  id: PongNoFrameskip-v4
agent:
  n_step: 3
  terminal_on_life_loss: false
  target_every_updates: 2500
  epsilon: ladder
actors:
  envs_total: 360
replay:
  capacity: 2_000_000
  warmup: 50_000
  samples_per_insert: null
  beta: 0.4
learner:
  batch_size: 512
  lr: 6.25e-5
  optimizer_epsilon: 1.5e-7
  max_grad_norm: 40
eval:
  every_steps: 1_000_000
stop:
  steps: 250_000_000
