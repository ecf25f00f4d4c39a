"""`distrl check`: the plan of a run, and what its env does under random actions."""
