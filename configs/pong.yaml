# Double DQN on Pong, tuned for a few CPU cores: small frames and a small network.
# Needs: the atari extra
# Reaches: about 20 of 21, in 6 to 22 minutes on two cores
env:
  id: PongNoFrameskip-v4
  resize: [42, 42]
agent:
  name: dqn
  n_step: 10
  tau: 0.01
  epsilon: {start: 1.0, end: 0.02, steps: 50_000}
network:
  convolutions: [[16, 6, 3], [32, 3, 2]]
  hidden: [256]
actors:
  envs_total: 16
replay:
  capacity: 100_000
  warmup: 5000
  samples_per_insert: 6
  alpha: 0.5
  beta: 0.5
learner:
  batch_size: 64
  lr: 5e-4
  threads: 1
eval:
  every_steps: 100_000
  episodes: 4
stop:
  steps: 3_000_000
  score: 19
