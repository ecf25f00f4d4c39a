# Double DQN on four colour frames (84x84x12), for slow games: two updates a step.
# Needs: a GPU, and env.id for your own game; the default, Pong, needs the atari extra
# Reaches: not measured in full; shrunk, it learns a small picture game
env:
  id: ALE/Pong-v5
  resize: [84, 84]
  grayscale: false
  frame_stack: 4
agent:
  name: dqn
  gamma: 0.97
  n_step: 1
  dueling: false
  loss: squared
  target_every_updates: 4000
  epsilon: {start: 1.0, end: 0.1, factor: 0.999954, per: episode}
network:
  convolutions: [[32, 6, 2], [64, 6, 2], [64, 4, 2]]
  hidden: [512]
  layer_norm: false
actors:
  envs_total: 2
replay:
  capacity: 150_000
  warmup: 1000
  samples_per_insert: 256
  alpha: 0
learner:
  batch_size: 128
  lr: 1e-4
eval:
  every_steps: 50_000
stop:
  steps: 2_000_000
