# Double DQN on wide grey frames (72x128x4), with a uniform replay on disk.
# Needs: env.id for your own game; the default, Pong, needs the atari extra
# Reaches: not measured in full; shrunk, it learns a small picture game
env:
  id: ALE/Pong-v5
  resize: [72, 128]
  grayscale: true
  frame_stack: 4
agent:
  name: dqn
  n_step: 1
  dueling: false
  loss: huber
  target_every_updates: 1000
  epsilon: {start: 1.0, end: 0.05, factor: 0.99999, per: step}
network:
  encoder: nature
  hidden: [512]
  layer_norm: false
actors:
  envs_total: 8
replay:
  capacity: 500_000
  warmup: 10_000
  samples_per_insert: 8
  alpha: 0
  storage: disk
learner:
  batch_size: 32
  optimizer: adam
  lr: 1e-4
eval:
  every_steps: 100_000
stop:
  steps: 5_000_000
