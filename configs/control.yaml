# PPO for an env whose return is mostly beyond control, or which clips what cannot be done.
# Needs: env.id
# Reaches: 40% of the way from the rule to perfect foresight on the example battery.py
extends: ppo
agent:
  gamma: 0.998
  gae_lambda: 0.92
  # Wide noise wastes whatever has been stored, so storing would seem to be worth nothing.
  initial_std: 0.2
  entropy_bonus: {start: 0.04, end: 0.005, steps: 6_000_000}
  mean_penalty: {start: 0.05, end: 0.01, steps: 6_000_000}
  value_weight: 2
learner:
  lr: {start: 1e-3, end: 5e-5, steps: 6_000_000}
eval:
  every_steps: 300_000
stop:
  steps: 6_000_000
