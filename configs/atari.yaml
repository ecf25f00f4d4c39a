# Double DQN on any Atari game, for one machine with a GPU; Breakout unless env.id says otherwise.
# Needs: the atari extra, about 16 cores, and a GPU with 10 GiB for the device cache
# Reaches: not measured in full; shrunk, it learns a small picture game
env:
  id: ALE/Breakout-v5
agent:
  name: dqn
  reward_clip: 1
  terminal_on_life_loss: true
  head_hidden: 512
  target_every_updates: 1000
network:
  encoder: nature
  hidden: []
actors:
  envs_total: 32
replay:
  capacity: 1_000_000
  warmup: 50_000
  samples_per_insert: 8
  beta: {start: 0.4, end: 1.0, steps: 10_000_000}
learner:
  batch_size: 256
  lr: 2e-4
  optimizer_epsilon: 2e-5
eval:
  every_steps: 250_000
  # A little noise, so that a policy which never serves the ball does not stall an evaluation.
  epsilon: 0.01
stop:
  steps: 10_000_000
