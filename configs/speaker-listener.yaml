# PPO on MPE's speaker and listener, who are one team with unequal spaces.
# Needs: the pettingzoo extra
# Reaches: about −8, where random play has −42
extends: ppo
env:
  id: mpe2.simple_speaker_listener_v4:parallel_env
agent:
  gamma: 0.95
  entropy_bonus: 0.01
  epochs: 4
actors:
  envs_total: 32
eval:
  every_steps: 100_000
  episodes: 100
