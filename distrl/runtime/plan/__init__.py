"""From settings to a plan: every `auto` decided, every check made, and each role's own spec."""

from distrl.runtime.plan.layout import fitted, make_plan, plan_for, scaled, with_on_eval
from distrl.runtime.plan.specs import Hardware, Plan

__all__ = ["Hardware", "Plan", "fitted", "make_plan", "plan_for", "scaled", "with_on_eval"]
