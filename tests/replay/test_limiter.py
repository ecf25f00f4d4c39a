from hypothesis import given
from hypothesis import strategies as st

from distrl.replay.flow.limiter import RateLimiter


@given(
    ratio=st.sampled_from([0.25, 1, 7.5, 256]),
    batch=st.integers(1, 64),
    batches=st.integers(1, 8),
    rollout=st.integers(1, 100),
    actors=st.integers(1, 9),
    choices=st.lists(st.integers(0, 1000), max_size=200),
)
def test_in_any_order_the_ratio_holds_and_someone_can_move(
    ratio, batch, batches, rollout, actors, choices
):
    limiter = RateLimiter(ratio, batch * batches, rollout, actors)
    limiter.start()
    open_rollouts = steps = samples = 0
    for choice in choices:
        allowed = limiter.samples_allowed(batch * batches) // batch * batch
        assert allowed == min(batches, int(ratio * steps - samples) // batch) * batch
        moves = ["learn"] * (allowed > 0) + ["finish", "die"] * (open_rollouts > 0)
        moves += ["begin"] * (
            open_rollouts < actors and limiter.may_step((open_rollouts + 1) * rollout)
        )
        assert moves, "deadlock"
        move = moves[choice % len(moves)]
        open_rollouts += (move == "begin") - (move in ("finish", "die"))
        if move == "learn":
            limiter.sampled(allowed)
            samples += allowed
        if move == "finish":
            limiter.stepped(rollout)
            steps += rollout
        assert 0 <= ratio * steps - samples <= limiter.slack


def test_warm_up_is_free_and_is_not_owed_to_the_learner():
    limiter = RateLimiter(8, 32, 10, 1)
    limiter.stepped(10**6)
    assert limiter.may_step(10**6)
    assert limiter.samples_allowed(32) == 0
    limiter.start()
    limiter.stepped(2)
    assert limiter.samples_allowed(32) == 16


def test_without_a_ratio_both_sides_run_free():
    limiter = RateLimiter(None, 32, 10, 1)
    limiter.start()
    limiter.sampled(10**9)
    assert limiter.samples_allowed(32) == 32
    assert limiter.may_step(10**9)
