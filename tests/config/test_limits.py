import pytest

from distrl.errors import InputError
from distrl.runtime.plan import make_plan


@pytest.mark.parametrize(
    ("word", "limit"),
    [
        ("network.hidden=[1000000,1000000]", r"1,000,0[\d,]+ parameters.* has room for [\d,]+"),
        ("learner.batch_size=1e12", "1000000"),
        ("actors.envs_total=1e9", "65536"),
        ("actors.envs_each=1e9", "65536"),
        ("learner.threads=100000", "1024"),
        ("eval.episodes=1e15", "1000000"),
        ("stop.steps=1e30", str(2**63)),
        (f"stop.steps={10**400}", str(2**63)),
    ],
)
def test_an_absurd_size_is_refused_with_its_limit(word, limit):
    with pytest.raises(InputError, match=f"{word.partition('=')[0]} .*{limit}"):
        make_plan("cartpole", [word])
